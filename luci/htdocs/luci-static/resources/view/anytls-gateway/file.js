'use strict';
'require view';
'require anytls-gateway.api as api';
'require anytls-gateway.config as config';
'require anytls-gateway.editor as editor';
'require anytls-gateway.forms as forms';
'require anytls-gateway.widgets as widgets';

const { el, note, button } = widgets;

/**
 * @param {'simple' | 'file'} mode
 * @returns {Promise<void>}
 */
async function setMode(mode) {
  config.set({ mode });
  await config.check();
  await config.commit();
}

/**
 * @param {boolean} usesFile
 * @param {() => void} afterLeaving
 * @returns {HTMLElement}
 */
function modeNote(usesFile, afterLeaving) {
  if (!usesFile) {
    return note('plain', _('This file is not in use. A mihomo or Clash config here can take the place of the Nodes and Routing pages.'));
  }
  const effect = _('Nodes and rules will come from the Nodes and Routing pages. If you have added no node there, the gateway stops. The file is kept.');
  /** @type {() => void} */
  const leave = () => widgets.dialog(_('Stop using the file'), [el('p', '', effect)], _('Stop using the file'),
    () => setMode('simple').then(afterLeaving));
  return note('good', el('div', 'atg-row', _('Nodes, rules and DNS come from this file.'), button(_('Stop using the file'), leave)));
}

/**
 * @param {Mistake} mistake
 * @param {(line: number) => void} goTo
 * @returns {HTMLElement}
 */
function mistakeNote(mistake, goTo) {
  const { line, key, message } = mistake;
  if (!line) return note('bad', forms.describe(mistake));
  const place = button(_('Line %d').format(line), () => goTo(line));
  return note('bad', place, ' ', key ? `${key}: ${message}` : message);
}

/**
 * @param {string} saved The file's text.
 * @param {boolean} usesFile
 * @returns {Child[]}
 */
function fileEditor(saved, usesFile) {
  const text = editor.create(saved);
  const mode = el('div', '');
  const result = el('div', '');
  const actions = el('div', 'atg-row');
  let clean = text.input.value;

  /** @type {(verdict: Verdict, success: string) => void} */
  const show = ({ ok, errors, warnings }, success) => {
    const lines = errors.flatMap(({ line }) => line ?? []);
    widgets.fill(result,
      ok && note('good', success),
      ...errors.map((mistake) => mistakeNote(mistake, text.goTo)),
      ...warnings.map((warning) => note('warn', warning)));
    text.mark(lines);
    if (lines.length > 0) text.goTo(lines[0]);
  };
  /** @type {() => Promise<void>} */
  const check = async () => show(await api.checkFile(text.input.value), _('The file is valid. It has not been saved.'));
  /** @type {() => Promise<void>} */
  const save = async () => {
    widgets.fill(result);
    const written = text.input.value;
    const verdict = await api.writeFile(written);
    if (verdict.ok) {
      clean = written;
      await api.finish('reload');
      if (config.get('mode') !== 'file') await setMode('file');
      draw(true);
    }
    show(verdict, _('Saved and applied.'));
  };

  const picker = el('input', { type: 'file', style: 'display: none' });
  picker.addEventListener('change', async () => {
    try {
      if (!picker.files?.length) return;
      text.input.value = await editor.readText(picker.files[0]);
      await check();
    } catch (error) {
      widgets.fill(result, note('bad', widgets.messageOf(error)));
    }
    picker.value = '';
  });
  /** @type {(isUsed: boolean) => void} */
  const draw = (isUsed) => {
    widgets.fill(mode, modeNote(isUsed, () => draw(false)));
    widgets.fill(actions,
      button(_('Upload a file…'), () => picker.click()),
      button(_('Check'), check, 'action'),
      button(isUsed ? _('Save & Apply') : _('Save and use this file'), save, 'action important'));
  };

  draw(usesFile);
  text.input.addEventListener('input', () => result.querySelector('.atg-good')?.remove());
  window.addEventListener('beforeunload', (event) => text.input.value !== clean && event.preventDefault());
  return [mode, text.element, actions, picker, result];
}

return view.extend({
  handleSave: null,
  handleSaveApply: null,
  handleReset: null,

  /** @returns {Promise<HTMLElement>} */
  async render() {
    if (!config.isWritable()) return widgets.lockedPage();
    const [overview] = await Promise.all([api.overview(), config.load()]);
    // A file that cannot be read can still be replaced.
    const { text, failure } = await api.readFile().then(
      (file) => ({ ...file, failure: null }),
      (error) => ({ text: '', failure: note('bad', widgets.messageOf(error)) }));
    const parts = fileEditor(text, overview.mode === 'file');
    return widgets.page(widgets.section('/etc/anytls-gateway/config.yaml', failure, ...parts));
  },
});
