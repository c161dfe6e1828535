'use strict';
'require baseclass';
'require form';
'require ui';
'require anytls-gateway.config as config';
'require anytls-gateway.widgets as widgets';

// LuCI's forms and its Save & Apply, with the gateway's verdict shown beside the fields.

/**
 * Shows each mistake of a refusal at its field, and whatever has no field at the top.
 * @param {unknown} error
 * @param {(mistake: Mistake) => Element | null | undefined} fieldOf
 * @returns {void}
 */
function showRefusal(error, fieldOf) {
  const mistakes = config.mistakesOf(error);
  if (mistakes.length === 0) widgets.report(error);
  const elsewhere = [];
  for (const mistake of mistakes) {
    const field = fieldOf(mistake);
    if (field) widgets.markMistake(field, mistake.message);
    else elsewhere.push(describe(mistake));
  }
  if (elsewhere.length > 0) widgets.report(_('Not saved: %s').format(elsewhere.join('; ')));
}

/**
 * @param {Mistake} mistake
 * @returns {string}
 */
function describe({ line, key, option, message }) {
  const place = line ? _('Line %d of the file').format(line) : (option ?? key);
  return place ? `${place}: ${message}` : message;
}

/**
 * Gives a view its Save & Apply, Save and Reset buttons.
 * @param {View} view
 * @param {() => Promise<void>} save
 * @param {() => unknown} reset
 * @param {(mistake: Mistake) => Element | null | undefined} fieldOf
 * @returns {void}
 */
function addButtons(view, save, reset, fieldOf) {
  /** @type {() => Promise<boolean>} */
  const trySave = async () => {
    widgets.clearMistakes();
    try {
      await save();
      return true;
    } catch (error) {
      showRefusal(error, fieldOf);
      return false;
    }
  };
  view.handleSave = trySave;
  view.handleSaveApply = async (event, mode) => {
    if (await trySave()) ui.changes.apply(mode === '0');
  };
  view.handleReset = reset;
}

/**
 * A form for the main section.
 * @param {View} view
 * @param {(section: (title: string) => FormSection) => void} define
 * @returns {Promise<HTMLElement>}
 */
function render(view, define) {
  const map = new form.Map(config.CONFIG);
  define((title) => map.section(form.NamedSection, config.MAIN, 'gateway', title));
  addButtons(view, () => map.save(config.check, true), () => map.reset(), ({ section, option }) => {
    const field = map.findElement('id', `cbid.${config.CONFIG}.${section}.${option}`);
    return field?.closest('.hidden') ? null : field;
  });
  return map.render();
}

/**
 * Shows `fallback` while the option is not set, without writing it. A default that was written
 * would later override the YAML file.
 * @param {FormOption} option
 * @param {string | string[]} fallback
 * @returns {FormOption}
 */
function withDefault(option, fallback) {
  option.load = () => config.get(option.option) ?? fallback;
  option.retain = true;
  return option;
}

/**
 * @param {FormSection} section
 * @param {{name: string, title: string, help?: string, fallback: string}} field
 * @param {[string, string][]} choices Values and their labels.
 * @returns {FormOption}
 */
function choice(section, { name, title, help, fallback }, choices) {
  const option = section.option(form.ListValue, name, title, help);
  for (const [value, label] of choices) option.value(value, label);
  return withDefault(option, fallback);
}

/**
 * @param {string} text
 * @returns {string[]} Each entry once.
 */
function splitEntries(text) {
  return [...new Set(text.split(/[\s,，]+/).filter(Boolean))];
}

/**
 * A UCI list as lines of text, so that many entries can be pasted at once.
 * @param {FormSection} section
 * @param {{name: string, title: string, help?: string, example: string}} field
 * @returns {FormOption}
 */
function lines(section, { name, title, help, example }) {
  const option = section.option(form.TextValue, name, title, help);
  option.rows = 3;
  option.placeholder = example;
  option.retain = true;
  option.load = () => L.toArray(config.get(name)).join('\n');
  option.write = (id, text) => {
    const entries = splitEntries(text);
    config.set({ [name]: entries.length > 0 ? entries : null });
  };
  return option;
}

return baseclass.extend({ showRefusal, describe, addButtons, render, withDefault, choice, splitEntries, lines });
