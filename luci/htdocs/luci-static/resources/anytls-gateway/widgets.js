'use strict';
'require baseclass';
'require poll';
'require ui';

// The only module that makes elements. LuCI reads a lone string as HTML, and one in an array as
// text, so everything here passes arrays.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Record<string, unknown>} attributes A string is the class.
 * @param {...Child} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
function el(tag, attributes, ...children) {
  const given = typeof attributes === 'string' ? { class: attributes || null } : attributes;
  return /** @type {HTMLElementTagNameMap[Tag]} */ (E(tag, given, present(children)));
}

/**
 * @param {Child[]} children
 * @returns {(Node | string)[]}
 */
function present(children) {
  return children.flatMap((child) => (typeof child === 'number' ? String(child) : child || []));
}

/**
 * @param {HTMLElement} parent
 * @param {...Child} children
 * @returns {void}
 */
function fill(parent, ...children) {
  parent.replaceChildren(...present(children));
}

/**
 * Like `fill`, but leaves the children that are equal alone, and so their focus, selection
 * and listeners.
 * @param {HTMLElement} parent
 * @param {...Child} children
 * @returns {void}
 */
function update(parent, ...children) {
  const wanted = [...el('div', '', ...children).childNodes];
  const old = [...parent.childNodes];
  wanted.forEach((child, index) => {
    if (!old[index]) parent.append(child);
    else if (!old[index].isEqualNode(child)) old[index].replaceWith(child);
  });
  old.slice(wanted.length).forEach((child) => child.remove());
}

/**
 * @param {...Child} children
 * @returns {HTMLElement}
 */
function page(...children) {
  const href = `${L.resource('anytls-gateway/style.css')}?v=${L.env.resource_version}`;
  return el('div', 'atg', el('link', { rel: 'stylesheet', href }), el('h2', '', _('AnyTLS Gateway')), ...children);
}

/** @returns {HTMLElement} */
function lockedPage() {
  return page(note('plain', _('This page holds passwords, so it needs write access.')));
}

/**
 * Says that something is up to the YAML file, and leads there.
 * @param {string} text
 * @returns {HTMLElement}
 */
function fileNote(text) {
  return note('plain', text, ' ', link('file', _('Edit the file')));
}

/**
 * @param {string} title
 * @param {...Child} children
 * @returns {HTMLElement}
 */
function section(title, ...children) {
  return el('div', 'cbi-section', el('h3', '', title), ...children);
}

/**
 * The gateway's messages have names and commands between backticks.
 * @param {...Child} children
 * @returns {Child[]}
 */
function prose(...children) {
  /** @type {(text: string) => Child[]} */
  const split = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el('code', '', part) : part));
  return children.flatMap((child) => (typeof child === 'string' ? split(child) : [child]));
}

/**
 * @param {Tone} tone
 * @param {...Child} children
 * @returns {HTMLElement}
 */
function note(tone, ...children) {
  return el('div', { class: `atg-note atg-${tone}`, role: tone === 'bad' ? 'alert' : null }, ...prose(...children));
}

/**
 * @param {...Child} children
 * @returns {HTMLElement}
 */
function hint(...children) {
  return el('div', 'atg-hint', ...prose(...children));
}

/**
 * @param {{tone: Tone, text: string}} words
 * @returns {HTMLElement}
 */
function toned({ tone, text }) {
  return el('span', `atg-toned atg-${tone}`, text);
}

/**
 * @param {string} name Of one of our pages.
 * @param {string} text
 * @returns {HTMLElement}
 */
function link(name, text) {
  return el('a', { href: L.url(`admin/services/anytls-gateway/${name}`) }, text);
}

/**
 * @param {unknown} error
 * @returns {string}
 */
function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/**
 * Shows an error that belongs to no field.
 * @param {unknown} error
 * @returns {void}
 */
function report(error) {
  document.querySelector('.atg-report')?.remove();
  const shown = ui.addNotification(null, [el('p', '', messageOf(error))], 'error');
  shown.classList.add('atg-report');
  shown.scrollIntoView({ block: 'center' });
}

/**
 * A button that spins while its action runs, and reports a failure.
 * @param {string} label
 * @param {() => unknown} action
 * @param {'neutral' | 'action' | 'action important' | 'negative'} [kind]
 * @returns {HTMLButtonElement}
 */
function button(label, action, kind = 'neutral') {
  const click = ui.createHandlerFn({}, () => Promise.resolve().then(clearMistakes).then(action).catch(report));
  return el('button', { type: 'button', class: `btn cbi-button cbi-button-${kind}`, click }, label);
}

/**
 * @param {[string, string][]} choices Values and their labels.
 * @param {string} chosen
 * @param {string} label For screen readers.
 * @returns {HTMLSelectElement}
 */
function select(choices, chosen, label) {
  const options = choices.map(([value, text]) => el('option', { value, selected: value === chosen || null }, text));
  return el('select', { class: 'cbi-input-select', 'aria-label': label }, ...options);
}

/**
 * @param {string} placeholder
 * @returns {HTMLInputElement}
 */
function searchBox(placeholder) {
  return el('input', { type: 'text', placeholder, 'aria-label': placeholder, autocapitalize: 'off' });
}

/**
 * On a phone, the theme shows each cell under its title.
 * @param {string[]} titles
 * @param {Child[][]} rows
 * @returns {HTMLElement}
 */
function table(titles, rows) {
  /** @type {(cell: Child, column: number) => HTMLElement} */
  const td = (cell, column) => el('td', { class: 'td', 'data-title': (column && titles[column]) || null }, cell);
  const head = el('tr', 'tr table-titles', ...titles.map((title) => el('th', 'th', title)));
  return el('table', 'table', head, ...rows.map((cells) => el('tr', 'tr', ...cells.map(td))));
}

/**
 * Draws what `draw` gives, now and at an interval. A failure takes the place of stale content.
 * @param {number} seconds
 * @param {() => Promise<Child[]>} draw
 * @returns {Promise<Live>}
 */
async function live(seconds, draw) {
  const element = el('div', '');
  let asked = 0;
  let drawn = 0;
  /** @type {() => Promise<void>} */
  const refresh = async () => {
    const turn = ++asked;
    const children = await draw().catch((error) => [note('bad', messageOf(error))]);
    if (turn < drawn) return;
    drawn = turn;
    update(element, ...children);
  };
  await refresh();
  poll.add(async () => (element.querySelector('button.spinning') ? undefined : refresh()), seconds);
  return { element, refresh };
}

/**
 * Shows a dialog until it is cancelled or `action` succeeds.
 * @param {string} title
 * @param {HTMLElement[]} content
 * @param {string} label Of the button that goes ahead.
 * @param {() => Promise<unknown>} action
 * @returns {void}
 */
function dialog(title, content, label, action) {
  const failure = el('div', '');
  /** @type {() => Promise<void>} */
  const proceed = () => action().then(ui.hideModal, (error) => fill(failure, note('bad', messageOf(error))));
  const buttons = [button(_('Cancel'), ui.hideModal), ' ', button(label, proceed, 'action important')];
  ui.showModal([title], [el('div', 'atg', ...content, failure), el('div', 'right', ...buttons)]);
}

/**
 * Shows a mistake under its field, until `clearMistakes`.
 * @param {Element} field
 * @param {string} message
 * @returns {void}
 */
function markMistake(field, message) {
  const shown = note('bad', message);
  shown.classList.add('atg-mistake');
  field.after(shown);
  shown.scrollIntoView({ block: 'center' });
}

/** @returns {void} */
function clearMistakes() {
  document.querySelectorAll('.atg-mistake, .atg-report').forEach((shown) => shown.remove());
}

return baseclass.extend({
  el, fill, update, page, lockedPage, section, prose, note, fileNote, hint, toned, link, button, select, searchBox,
  table, live, dialog, messageOf, report, markMistake, clearMistakes,
});
