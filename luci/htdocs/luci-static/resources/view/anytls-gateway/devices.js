'use strict';
'require poll';
'require view';
'require anytls-gateway.api as api';
'require anytls-gateway.config as config';
'require anytls-gateway.forms as forms';
'require anytls-gateway.hosts as hosts';
'require anytls-gateway.widgets as widgets';
'require anytls-gateway.words as words';

const { el, hint } = widgets;

/**
 * @typedef {object} Row
 * @property {Host} host
 * @property {HTMLElement} proxied
 * @property {HTMLElement} direct
 * @property {HTMLSelectElement | null} policy
 */

/**
 * @param {Host} host
 * @param {string[]} exits The names of the groups and nodes.
 * @returns {HTMLSelectElement}
 */
function policySelect(host, exits) {
  const chosen = host.policy.startsWith(hosts.NODE) ? [host.policy.slice(hosts.NODE.length)] : [];
  /** @type {[string, string][]} */
  const nodes = [...new Set([...exits, ...chosen])]
    .map((name) => [hosts.NODE + name, _('Through %s').format(words.exit(name))]);
  return widgets.select([['rules', _('Follow the rules')], ['direct', _('Direct')], ['block', _('Blocked')], ...nodes],
    host.policy, hosts.label(host));
}

/**
 * @param {Row} row
 * @param {Device | null} traffic
 * @returns {void}
 */
function showTraffic({ proxied, direct }, traffic) {
  /** @type {(down: number, up: number) => string} */
  const both = (down, up) => `↓ ${words.bytes(down)}  ↑ ${words.bytes(up)}`;
  widgets.update(proxied, traffic ? both(traffic.proxied_down, traffic.proxied_up) : '–');
  widgets.update(direct, traffic ? both(traffic.direct_down, traffic.direct_up) : '–');
}

/**
 * @param {Row[]} rows
 * @returns {HTMLElement}
 */
function deviceTable(rows) {
  const titles = [_('Device'), _('Proxied'), _('Direct'), ...(config.isWritable() ? [_('Internet access')] : [])];
  return widgets.table(titles, rows.map(({ host, proxied, direct, policy }) => [
    el('div', '', el('strong', '', hosts.label(host)),
      hint([host.name && host.address, host.mac].filter(Boolean).join(' · '))),
    proxied,
    direct,
    policy ?? _('Follow the rules'),
  ].slice(0, titles.length)));
}

return view.extend({
  handleSave: null,
  handleSaveApply: null,
  handleReset: null,

  /** @returns {Promise<HTMLElement>} */
  async render() {
    const [overview, { dhcp_leases = [] }] = await Promise.all([api.overview(), api.leases(), config.load()]);
    const all = overview.running ? await api.nodes() : null;
    const groups = all && overview.mode === 'file' ? all.groups.filter(({ hidden }) => !hidden) : [];
    const exits = [...groups, ...(all?.nodes ?? [])].map(({ name }) => name);
    const list = el('div', '');
    /** @type {Row[]} */
    let rows = [];
    /** @type {Map<string | null | undefined, HTMLElement>} */
    const fields = new Map();

    /** @type {() => Promise<Host[]>} */
    const loadHosts = async () => hosts.merge(dhcp_leases, (await api.devices()).devices, config.sections('device'));
    /** @type {() => Promise<void>} */
    const draw = async () => {
      rows = (await loadHosts()).map((host) => ({
        host,
        proxied: el('span', ''),
        direct: el('span', ''),
        policy: host.mac && config.isWritable() ? policySelect(host, exits) : null,
      }));
      rows.forEach((row) => showTraffic(row, row.host.traffic));
      widgets.fill(list, rows.length > 0 ? deviceTable(rows) : hint(_('No device has been seen yet.')));
    };
    /** @type {() => Promise<void>} */
    const save = async () => {
      for (const { host, policy } of rows) {
        const section = policy && hosts.setPolicy(host, policy.value);
        if (section) fields.set(section, policy);
      }
      await config.check();
      await config.save();
      await draw();
    };

    await draw();
    // Only the figures change, since drawing the rows again would undo a choice that is not saved.
    poll.add(async () => {
      const now = new Map((await loadHosts()).map((host) => [host.mac ?? host.address, host.traffic]));
      rows.forEach((row) => showTraffic(row, now.get(row.host.mac ?? row.host.address) ?? null));
    }, 5);
    if (config.isWritable()) forms.addButtons(this, save, draw, ({ section }) => fields.get(section));
    return widgets.page(widgets.section(_('Devices'),
      hint(_('A choice here goes before all rules, and holds while the gateway runs. It follows the MAC address, so turn off random addresses on the device.')),
      list));
  },
});
