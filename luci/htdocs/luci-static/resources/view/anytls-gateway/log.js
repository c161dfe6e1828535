'use strict';
'require view';
'require anytls-gateway.api as api';
'require anytls-gateway.widgets as widgets';
'require anytls-gateway.words as words';

const { el } = widgets;

return view.extend({
  handleSave: null,
  handleSaveApply: null,
  handleReset: null,

  /** @returns {Promise<HTMLElement>} */
  async render() {
    const search = widgets.searchBox(_('Search the log'));
    const onlyTrouble = el('input', { type: 'checkbox' });
    const list = el('div', 'atg-log');
    /** @type {string[]} */
    let lines = [];

    /** @type {() => void} */
    const draw = () => {
      const shown = lines
        .filter((line) => line.toLowerCase().includes(search.value.toLowerCase()))
        .map(words.logLine)
        .filter(({ tone }) => !onlyTrouble.checked || tone !== 'plain')
        .map((line) => el('div', '', el('time', '', line.time), ' ', widgets.toned(line)))
        .reverse();
      widgets.update(list, ...shown, shown.length === 0 && el('p', '', _('No lines to show.')));
    };
    search.addEventListener('input', draw);
    onlyTrouble.addEventListener('change', draw);
    const failure = await widgets.live(3, async () => {
      ({ lines } = await api.log());
      draw();
      return [];
    });
    return widgets.page(widgets.section(_('Log, newest first'),
      el('div', 'atg-row', search, el('label', '', onlyTrouble, _('Only warnings and errors'))),
      failure.element,
      list));
  },
});
