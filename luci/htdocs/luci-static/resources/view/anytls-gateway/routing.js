'use strict';
'require form';
'require view';
'require anytls-gateway.api as api';
'require anytls-gateway.config as config';
'require anytls-gateway.forms as forms';
'require anytls-gateway.hosts as hosts';
'require anytls-gateway.widgets as widgets';
'require anytls-gateway.words as words';

const { el, note, hint, toned, button } = widgets;
const FAILURES_SHOWN = 8;

/**
 * @param {(title: string) => FormSection} section
 * @returns {void}
 */
function defineRules(section) {
  const rules = section(_('Rules'));
  const preset = forms.choice(rules, { name: 'preset', title: _('What to proxy'), fallback: 'all' }, [
    ['all', _('Everything')],
    ['bypass_country', _('Everything but my country')],
    ['blocked_only', _('Only sites that are blocked in China')],
  ]);
  preset.widget = 'radio';
  preset.orientation = 'vertical';

  const country = rules.option(form.Value, 'country', _('My country'), _('For another, enter its two-letter code.'));
  country.value('cn', _('China'));
  country.value('ir', _('Iran'));
  country.value('ru', _('Russia'));
  country.rmempty = false;
  forms.withDefault(country, 'cn').depends('preset', 'bypass_country');

  const help = _('One domain or address a line. A domain includes its subdomains. These lists go before the choice above.');
  forms.lines(rules, { name: 'direct_domain', title: _('Always direct'), example: 'bank.example.com' });
  forms.lines(rules, { name: 'proxy_domain', title: _('Always proxied'), example: 'video.example.com' });
  forms.lines(rules, { name: 'block_domain', title: _('Always blocked'), example: 'ads.example.com', help });
}

/**
 * @param {View} page
 * @returns {Promise<Child[]>}
 */
async function rulesForm(page) {
  if (!config.isWritable()) return [];
  const parts = [await forms.render(page, defineRules), page.addFooter?.()];
  // The buttons belong under the form, and not at the foot of the page.
  page.addFooter = () => null;
  return parts;
}

/**
 * @param {Failure[]} failures Newest first.
 * @returns {HTMLElement}
 */
function failureTable(failures) {
  const rows = failures.slice(0, FAILURES_SHOWN).map((failure) => [
    el('div', '', el('strong', '', `${failure.name ?? failure.address}:${failure.port}`),
      hint(failure.source.replace(/:\d+$/, ''))),
    words.ago(failure.seconds_ago) + (failure.count > 1 ? ` (×${failure.count})` : ''),
    words.exit(failure.node ?? failure.exit),
    failure.error,
  ]);
  return widgets.table([_('Site'), _('When'), _('Through'), _('Cause')], rows);
}

/**
 * @param {Explanation} found
 * @returns {Child[]}
 */
function answer(found) {
  return [
    note(found.exit.startsWith('REJECT') ? 'warn' : 'good',
      el('strong', '', `${found.name ?? found.address} → ${words.exit(found.exit)}`),
      el('div', '', found.rule ? _('By the rule %s').format(found.rule) : found.reason),
      found.needs_address && el('div', '', _('The name did not resolve, and its address could change this.'))),
    found.failures.length > 0 && failureTable(found.failures),
  ];
}

/**
 * @param {Device[]} devices
 * @returns {HTMLElement}
 */
function explainSection(devices) {
  const site = widgets.searchBox(_('Domain, address or URL'));
  /** @type {[string, string][]} */
  const known = hosts.merge([], devices, []).map((host) => [host.address ?? '', hosts.label(host)]);
  const from = widgets.select([['', _('From any device')], ...known], '', _('Device'));
  const result = el('div', '');
  const ask = button(_('Look up'), async () => {
    const asked = api.explain(site.value.trim(), from.value || undefined);
    widgets.fill(result, ...(await asked.then(answer, (error) => [note('bad', widgets.messageOf(error))])));
  }, 'action');
  site.addEventListener('keydown', ({ key }) => key === 'Enter' && ask.click());
  return widgets.section(_('Where does a site go?'), el('div', 'atg-row', site, from, ask), result);
}

/**
 * @param {List} list
 * @param {() => Promise<void>} refresh
 * @returns {Child[]}
 */
function listRow(list, refresh) {
  const troubles = [list.last_error, ...list.warnings].map((text) => text && hint(text));
  return [
    el('div', '', el('strong', '', list.name), hint(list.source)),
    el('div', '', toned(words.listState(list)), ...troubles),
    el('div', '', list.entries?.toLocaleString() ?? '–',
      !!list.updated && hint(_('Updated %s').format(words.ago(Date.now() / 1000 - list.updated)))),
    el('div', 'atg-actions',
      config.isWritable() && button(_('Update'), () => api.update(list.name).finally(refresh), 'action')),
  ];
}

/**
 * @param {() => Promise<void>} refresh
 * @returns {Promise<Child[]>}
 */
async function reports(refresh) {
  if (!(await api.overview()).running) return [];
  const [{ failures }, { lists }] = await Promise.all([api.failures(), api.lists()]);
  const rows = lists.filter(({ type }) => type !== 'subscription').map((list) => listRow(list, refresh));
  return [
    widgets.section(_('Recent failures'),
      failures.length > 0 ? failureTable(failures) : hint(_('No connection has failed lately.'))),
    widgets.section(_('Downloaded lists'),
      rows.length > 0
        ? widgets.table([_('Name'), _('State'), _('Entries'), ''], rows)
        : hint(_('These rules need no list.'))),
  ];
}

return view.extend({
  handleSave: null,
  handleSaveApply: null,
  handleReset: null,

  /** @returns {Promise<HTMLElement>} */
  async render() {
    const [overview, { devices }] = await Promise.all([api.overview(), api.devices(), config.load()]);
    /** @type {Live} */
    const live = await widgets.live(5, () => reports(() => live.refresh()));
    const rules = overview.mode === 'file'
      ? [widgets.fileNote(_('Rules come from the config file.'))]
      : await rulesForm(this);
    return widgets.page(...rules, explainSection(devices), live.element);
  },
});
