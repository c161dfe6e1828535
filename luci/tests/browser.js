// Runs the pages in jsdom, on a small stand-in for LuCI and a scripted router. It has no forms.

import assert from 'node:assert/strict';
import { JSDOM } from 'jsdom';

import { REQUIRE, acl, modules } from './modules.js';

String.prototype.format = function (...values) {
  return this.replace(/%[sd]/g, () => values.shift());
};

/**
 * UCI in its three stages: changed in the page, saved, and committed.
 * @param {object[]} sections
 * @returns {object}
 */
function fakeUci(sections) {
  let draft = [];
  let unset = new Set();
  let added = 0;
  const find = (name) => draft.find((section) => section['.name'] === name);
  const uci = {
    saved: structuredClone(sections),
    committed: structuredClone(sections),
    unload: () => ([draft, unset] = [[], new Set()]),
    load: async () => draft.length || (draft = structuredClone(uci.saved)),
    // As in LuCI, the list still has the options that were unset.
    sections: () => structuredClone(draft),
    get: (config, name, option) => (unset.has(`${name}.${option}`) ? null : find(name)?.[option]),
    set(config, name, option, value) {
      unset[value === null ? 'add' : 'delete'](`${name}.${option}`);
      if (value !== null) find(name)[option] = value;
    },
    add: (config, type, name = `new${++added}`) => draft.push({ '.name': name, '.type': type }) && name,
    remove: (config, name) => draft.splice(draft.indexOf(find(name)), 1),
    async save() {
      uci.saved = draft.map((section) =>
        Object.fromEntries(Object.entries(section).filter(([option]) => !unset.has(`${section['.name']}.${option}`))));
    },
  };
  return uci;
}

/**
 * As LuCI's, it reads a lone string as HTML.
 * @param {Document} document
 * @returns {(tag: string, attributes: object, children: unknown) => HTMLElement}
 */
function elementMaker(document) {
  return (tag, attributes, children) => {
    const element = document.createElement(tag);
    for (const [name, value] of Object.entries(attributes)) {
      if (typeof value === 'function') element.addEventListener(name, value);
      else if (value !== null && value !== undefined) element.setAttribute(name, value);
    }
    if (Array.isArray(children)) element.append(...children);
    else element.innerHTML = children;
    return element;
  };
}

/**
 * @param {{answers?: object, sections?: object[], writable?: boolean}} [router] An answer may be a
 * function of the call's arguments.
 * @returns {object}
 */
export function browser({ answers = {}, sections = [], writable = true } = {}) {
  const { window } = new JSDOM();
  const { document } = window;
  window.Element.prototype.scrollIntoView = window.Element.prototype.scrollTo = () => {};
  const uci = fakeUci([{ '.name': 'main', '.type': 'gateway' }, ...sections]);
  const [declared, calls, refused, polls, uploads, applied] = [[], [], [], [], [], []];
  const granted = writable ? [acl.read, acl.write] : [acl.read];
  const all = { commit: () => ({ done: (uci.committed = uci.saved) }), check_settings: { ok: true }, ...answers };
  const show = (children) => document.body.appendChild(globals.E('div', { class: 'shown' }, children));

  const luci = {
    baseclass: { extend: (members) => members },
    view: { extend: (members) => members },
    form: {},
    uci: writable ? uci : { ...uci, load: () => assert.fail('UCI needs write access') },
    poll: { add: (task) => polls.push(task) },
    request: {
      async post(url, body) {
        uploads.push({ path: body.get('filename'), text: await body.get('filedata').text() });
        return { ok: true, json: () => ({}) };
      },
    },
    ui: {
      createHandlerFn: (context, handler) => handler,
      addNotification: (title, children) => show(children),
      showModal: (title, children) => show([globals.E('h4', {}, title), ...children]),
      hideModal: () => document.querySelector('.shown').remove(),
      changes: { init() {}, apply: (checked) => applied.push(checked) },
    },
    rpc: {
      declare({ object, method, params = [] }) {
        declared.push({ object, method });
        return async (...values) => {
          if (!granted.some(({ ubus }) => ubus[object]?.includes(method))) refused.push(method);
          const named = JSON.parse(JSON.stringify(Object.fromEntries(params.map((name, at) => [name, values[at]]))));
          calls.push([method, named]);
          return structuredClone(typeof all[method] === 'function' ? all[method](named) : all[method]);
        };
      },
    },
  };
  const globals = {
    window,
    document,
    getComputedStyle: window.getComputedStyle,
    setTimeout: (then) => setImmediate(then),
    location: { reload: () => calls.push(['reload page']) },
    _: (text) => text,
    E: elementMaker(document),
    L: { env: {}, url: (path) => path, resource: (path) => path, hasViewPermission: () => writable },
  };

  const load = (name) => {
    if (!luci[name]) {
      const source = modules.get(name);
      const needs = [...source.matchAll(REQUIRE)].map(([, other, alias]) => [alias ?? other, load(other)]);
      const scope = { ...globals, ...Object.fromEntries(needs) };
      luci[name] = new Function(...Object.keys(scope), source)(...Object.values(scope));
    }
    return luci[name];
  };
  const idle = async () => {
    for (let turn = 0; turn < 50; turn++) await new Promise(setImmediate);
  };
  return {
    document, uci, declared, calls, refused, uploads, applied,
    answers: all,
    module: (name) => load(`anytls-gateway.${name}`),
    text: (selector = 'body') => [...document.querySelectorAll(selector)].map((it) => it.textContent).join('|'),
    poll: () => Promise.all(polls.map((task) => task())),
    async open(name) {
      const view = load(`view.anytls-gateway.${name}`);
      document.body.append(await view.render());
      return view;
    },
    async click(label) {
      const buttons = [...document.querySelectorAll('button')];
      buttons.findLast((it) => (it.getAttribute('aria-label') ?? it.textContent).startsWith(label)).click();
      await idle();
    },
  };
}
