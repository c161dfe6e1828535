'use strict';
'require baseclass';
'require anytls-gateway.config as config';
'require anytls-gateway.forms as forms';
'require anytls-gateway.widgets as widgets';

// Where nodes come from: links and subscriptions.

const { el } = widgets;

/**
 * @param {string} line
 * @returns {Source}
 */
function parseLine(line) {
  const scheme = line.match(/^([a-z][a-z0-9+-]*):\/\//i)?.[1].toLowerCase();
  if (scheme === 'anytls') return { type: 'node', option: 'link', value: line };
  if (scheme === 'http' || scheme === 'https') return { type: 'subscription', option: 'url', value: line };
  if (!scheme) throw new Error(_('Expected a link that starts with anytls://, or a subscription that starts with https://.'));
  // The import buttons of providers wrap the subscription, as in clash://install-config?url=...
  const wrapped = line.match(/[?&]url=(https?%3A[^&#]+)/i)?.[1];
  if (wrapped) return parseLine(decodeURIComponent(wrapped));
  throw new Error(_('Only AnyTLS nodes are supported, and this link starts with %s://.').format(scheme));
}

/**
 * @param {string} text As pasted, one to a line.
 * @returns {Source[]}
 */
function parse(text) {
  const lines = text.split('\n').map((line) => line.trim());
  const distinct = [...new Set(lines.filter(Boolean))];
  if (distinct.length === 0) throw new Error(_('Paste a link or a subscription first.'));
  return distinct.map(parseLine);
}

/**
 * What may be shown of a link: never its password.
 * @param {string} link
 * @returns {{name: string, server: string}}
 */
function describeLink(link) {
  const [, server = '', name = ''] = link.match(/^[^#]*@([^/?#@]*)[^#@]*(?:#(.*))?$/) ?? [];
  try {
    return { name: decodeURIComponent(name) || server, server };
  } catch {
    return { name, server };
  }
}

/**
 * @returns {{name: string, section: Section}[]} Each under the name that the gateway gives it.
 */
function subscriptions() {
  return config.sections('subscription').map((section, index) => ({
    name: String(section.name ?? `subscription ${index + 1}`),
    section,
  }));
}

/** @returns {string} Not made from the URL, since names are shown to users who may not see that. */
function freeName() {
  const taken = subscriptions().map(({ name }) => name);
  for (let number = 1; ; number++) {
    const name = _('Subscription %d').format(number);
    if (!taken.includes(name)) return name;
  }
}

/**
 * Adds and applies all of the text, or none of it.
 * @param {string} text
 * @returns {Promise<void>}
 */
async function add(text) {
  const fresh = parse(text).filter(({ type, option, value }) =>
    config.sections(type).every((section) => section[option] !== value));
  if (fresh.length === 0) throw new Error(_('That has been added already.'));
  for (const { type, option, value } of fresh) {
    const name = type === 'subscription' ? freeName() : null;
    config.set({ name, [option]: value }, config.add(type));
  }
  config.set({ mode: 'simple' });
  await config.check();
  await config.commit();
}

/**
 * A box to paste into, and its button.
 * @param {string} label
 * @param {() => Promise<unknown>} afterAdding
 * @returns {HTMLElement}
 */
function pasteBox(label, afterAdding) {
  const input = el('textarea', {
    rows: 2,
    placeholder: 'https://…\nanytls://…',
    spellcheck: 'false',
    autocapitalize: 'off',
    'aria-label': _('Subscription or link'),
  });
  /** @type {() => Promise<unknown>} */
  const submit = async () => {
    try {
      await add(input.value);
    } catch (error) {
      if (config.mistakesOf(error).length === 0) return widgets.markMistake(row, widgets.messageOf(error));
      return forms.showRefusal(error, ({ option }) => (option === 'link' || option === 'url' ? row : null));
    }
    input.value = '';
    return afterAdding();
  };
  const row = el('div', 'atg-row', input, widgets.button(label, submit, 'action important'));
  return el('div', '', row);
}

return baseclass.extend({ parse, describeLink, subscriptions, add, pasteBox });
