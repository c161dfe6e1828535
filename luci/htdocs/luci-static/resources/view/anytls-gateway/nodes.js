'use strict';
'require view';
'require anytls-gateway.api as api';
'require anytls-gateway.config as config';
'require anytls-gateway.members as members';
'require anytls-gateway.sources as sources';
'require anytls-gateway.widgets as widgets';
'require anytls-gateway.words as words';

const { el, hint, toned, button } = widgets;

/** @returns {Promise<Nodes | null>} Null while the gateway is not running. */
async function loadNodes() {
  return (await api.overview()).running ? api.nodes() : null;
}

/**
 * The buttons that change a link or a subscription.
 * @param {string} name
 * @param {Section} section
 * @param {[string, string, string?][]} fields Options, their titles and their placeholders.
 * @param {() => Promise<unknown>} refresh
 * @returns {HTMLElement[]}
 */
function sourceButtons(name, section, fields, refresh) {
  const id = section['.name'];
  /** @type {() => void} */
  const edit = () => {
    const inputs = new Map(fields.map(([option, , placeholder]) =>
      [option, el('input', { type: 'text', value: config.get(option, id), placeholder, spellcheck: 'false' })]));
    const enabled = el('input', { type: 'checkbox', checked: config.isEnabled(section) || null });
    /** @type {() => Promise<unknown>} */
    const save = async () => {
      inputs.forEach((input, option) => config.set({ [option]: input.value.trim() }, id));
      config.set({ enabled: enabled.checked ? null : '0' }, id);
      await config.check().catch((error) => {
        const [mistake] = config.mistakesOf(error);
        const input = mistake?.section === id && inputs.get(mistake.option ?? '');
        if (!input) throw error;
        widgets.markMistake(input, mistake.message);
        throw new Error(_('Nothing was changed.'));
      });
      await config.commit();
      return refresh();
    };
    const labels = fields.map(([option, title]) => el('label', 'atg-field', title, inputs.get(option)));
    const toggle = el('div', 'atg-row', el('label', '', enabled, _('Enable')));
    widgets.dialog(name, [...labels, toggle], _('Save & Apply'), save);
  };
  const question = el('p', '', _('Remove “%s”?').format(name));
  /** @type {() => void} */
  const remove = () => widgets.dialog(_('Remove'), [question], _('Remove'), async () => {
    config.remove(id);
    await config.commit();
    return refresh();
  });
  const buttons = [button(_('Edit'), edit), button(_('Remove'), remove, 'negative')];
  // UCI renames a section when another is removed, and these buttons must then be replaced.
  buttons.forEach((each) => each.setAttribute('data-section', id));
  return buttons;
}

/**
 * @param {Quota | null | undefined} quota
 * @returns {Child}
 */
function quotaCell(quota) {
  if (!quota) return '–';
  const usage = words.usage(quota);
  return el('div', '',
    toned(usage),
    usage.share !== null && el('div', 'atg-meter', el('div', { style: `width: ${Math.round(usage.share * 100)}%` })),
    !!quota.expire && el('div', '', toned(words.expiry(quota.expire, Date.now() / 1000))));
}

/**
 * @param {string} name
 * @param {Provider | undefined} provider
 * @param {Section | undefined} section
 * @param {() => Promise<unknown>} refresh
 * @returns {Child[]}
 */
function subscriptionRow(name, provider, section, refresh) {
  /** @type {[string, string, string?][]} */
  const fields = [
    ['name', _('Name')],
    ['url', _('Subscription URL')],
    ['interval', _('Hours between updates (0: only on request)'), '24'],
    ['exclude', _('Leave out the nodes whose names match'), 'x10|Game'],
  ];
  const skipped = provider?.skipped.map(({ reason, count }) => hint(_('Skipped %d: %s').format(count, reason))) ?? [];
  return [
    el('div', '',
      el('strong', '', name),
      section && !config.isEnabled(section) && hint(_('Disabled')),
      !!provider?.updated && hint(_('Updated %s').format(words.ago(Date.now() / 1000 - provider.updated))),
      provider?.last_error && el('div', '', toned({ tone: 'bad', text: provider.last_error }))),
    el('div', '', provider?.nodes.length ?? '–', ...skipped),
    quotaCell(provider?.quota),
    el('div', 'atg-actions',
      provider && config.isWritable() && button(_('Update'), () => api.update(name).finally(refresh), 'action'),
      ...(section ? sourceButtons(name, section, fields, refresh) : [])),
  ];
}

/**
 * @param {Section} section
 * @param {() => Promise<unknown>} refresh
 * @returns {Child[]}
 */
function linkRow(section, refresh) {
  const { name, server } = sources.describeLink(String(section.link));
  return [
    el('div', '', el('strong', '', name), !config.isEnabled(section) && hint(_('Disabled'))),
    server,
    el('div', 'atg-actions', ...sourceButtons(name, section, [['link', _('Link')]], refresh)),
  ];
}

/**
 * @param {Provider[]} providers
 * @param {boolean} isEditable
 * @param {() => Promise<unknown>} refresh
 * @returns {Child[]}
 */
function sourceTables(providers, isEditable, refresh) {
  const subscriptions = isEditable
    ? sources.subscriptions().map(({ name, section }) =>
      subscriptionRow(name, providers.find((provider) => provider.name === name), section, refresh))
    : providers.map((provider) => subscriptionRow(provider.name, provider, undefined, refresh));
  const links = isEditable ? config.sections('node').map((section) => linkRow(section, refresh)) : [];
  return [
    subscriptions.length > 0 && widgets.table([_('Subscription'), _('Nodes'), _('Quota'), ''], subscriptions),
    links.length > 0 && widgets.table([_('Link'), _('Server'), ''], links),
  ];
}

/**
 * @param {Member} member
 * @param {boolean} isCurrent
 * @param {(() => unknown) | null} click
 * @returns {HTMLElement}
 */
function memberCard(member, isCurrent, click) {
  const remark = member.now ? `→ ${words.exit(member.now)}` : member.alive === false && member.last_error;
  const attributes = { type: 'button', class: 'atg-member', title: remark || null, click, disabled: !click || null };
  return el('button', { ...attributes, 'aria-pressed': String(isCurrent) },
    el('span', '', words.exit(member.name)),
    toned(words.latency(member)),
    remark && el('span', 'atg-hint', remark));
}

/**
 * The nodes of one group, to search, test and choose from.
 * @param {boolean} usesFile Only a file has groups worth choosing between.
 * @returns {{element: HTMLElement, show: (nodes: Nodes | null) => void}}
 */
function chooser(usesFile) {
  /** @type {Nodes | null} */
  let all = null;
  /** @type {string | undefined} */
  let groupName;
  const groups = el('div', 'atg-row');
  const search = widgets.searchBox(_('Search nodes'));
  const fastestFirst = el('input', { type: 'checkbox' });
  const cards = el('div', '');

  /** @type {() => Group | undefined} */
  const group = () => all?.groups.find(({ name }) => name === (groupName ?? all?.main));
  /** @type {() => Promise<void>} */
  const reload = async () => show(await loadNodes());
  /** @type {(member?: string) => Promise<void>} */
  const choose = (member) => api.select(group()?.name ?? '', member).then(reload).catch(widgets.report);
  const test = config.isWritable() && button(_('Test latency'), () => api.test(group()?.name).then(reload), 'action');
  const tools = el('div', '', groups,
    el('div', 'atg-row', search, el('label', '', fastestFirst, _('Fastest first')), test));

  /** @type {(nodes: Nodes) => void} */
  const drawGroups = (nodes) => {
    /** @type {[string, string][]} */
    const choices = nodes.groups.filter(({ hidden }) => !hidden).map(({ name }) => [name, name]);
    if (!usesFile || choices.length === 0) return widgets.fill(groups);
    const select = widgets.select([...choices, ['', _('All nodes')]], group()?.name ?? '', _('Group'));
    select.addEventListener('change', () => {
      groupName = select.value;
      show(all);
    });
    return widgets.update(groups, _('Group'), select);
  };
  /** @type {(nodes: Nodes) => void} */
  const drawCards = (nodes) => {
    const of = group();
    const target = config.isWritable() && of?.type !== 'load-balance' ? of : undefined;
    const shown = members.arrange(members.of(nodes, of), search.value, fastestFirst.checked).map((member) =>
      memberCard(member, member.name === (of ? of.now : nodes.main),
        target ? () => choose(member.name) : null));
    widgets.update(cards,
      target?.selected && target.type !== 'select' &&
        el('div', 'atg-row', button(_('Choose automatically again'), choose)),
      shown.length > 0 ? el('div', 'atg-members', ...shown) : hint(_('No nodes to show.')));
  };
  /** @type {(nodes: Nodes | null) => void} */
  const show = (nodes) => {
    all = nodes;
    tools.hidden = !nodes;
    if (!nodes) return widgets.fill(cards, hint(_('The nodes are listed here while the gateway runs.')));
    drawGroups(nodes);
    return drawCards(nodes);
  };

  search.addEventListener('input', () => show(all));
  fastestFirst.addEventListener('change', () => show(all));
  return { element: widgets.section(_('Nodes'), tools, cards), show };
}

return view.extend({
  handleSave: null,
  handleSaveApply: null,
  handleReset: null,

  /** @returns {Promise<HTMLElement>} */
  async render() {
    const [overview] = await Promise.all([api.overview(), config.load()]);
    const usesFile = overview.mode === 'file';
    const isEditable = config.isWritable() && !usesFile;
    const nodes = chooser(usesFile);
    /** @type {Live} */
    const tables = await widgets.live(3, async () => {
      const all = await loadNodes();
      nodes.show(all);
      await config.loaded();
      return sourceTables(all?.providers ?? [], isEditable, () => tables.refresh());
    });
    return widgets.page(
      widgets.section(_('Subscriptions and links'),
        usesFile && widgets.fileNote(_('Nodes come from the config file.')),
        tables.element,
        isEditable && sources.pasteBox(_('Add'), tables.refresh)),
      nodes.element);
  },
});
