'use strict';
'require view';
'require anytls-gateway.api as api';
'require anytls-gateway.config as config';
'require anytls-gateway.sources as sources';
'require anytls-gateway.widgets as widgets';
'require anytls-gateway.words as words';

const { el, note, hint, button } = widgets;
const SETTLE_SECONDS = 12;
const CHECKS_SHOWN = 3;

/**
 * Waits for procd to act on a change, so that the state in between is not shown as a fault.
 * @param {(overview: Overview) => boolean} isSettled
 * @returns {Promise<void>}
 */
async function settle(isSettled) {
  for (let second = 0; second < SETTLE_SECONDS; second++) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    // A gateway that is just stopping gives no answer.
    if (await api.overview().then(isSettled, () => false)) return;
  }
}

/**
 * procd forgets a service that was stopped or disabled, so a commit alone may start nothing.
 * @returns {Promise<void>}
 */
async function start() {
  const { running, cause } = await api.overview();
  if (!running && cause !== 'stopped') return;
  if (!running) await api.restart();
  await settle(({ state }) => state === 'proxying');
}

/**
 * @param {Overview} overview
 * @param {(enabled: boolean) => Promise<void>} setEnabled
 * @returns {HTMLElement}
 */
function stateCard(overview, setEnabled) {
  const { tone, title, cause, effect } = words.state(overview);
  const toggle = el('button', {
    type: 'button',
    class: 'atg-switch',
    role: 'switch',
    'aria-checked': String(overview.enabled),
    'aria-label': _('Enable'),
    title: _('Enable'),
    disabled: !config.isWritable() || null,
    click: () => setEnabled(!overview.enabled),
  });
  const detail = overview.detail && el('div', 'atg-detail', overview.detail);
  const canStart = overview.cause === 'stopped' && config.isWritable();
  const text = el('div', '', el('strong', '', title), `${cause} ${effect}`, detail,
    canStart && el('div', 'atg-row', button(_('Start'), start, 'action important')));
  return el('div', `atg-state atg-${tone}`, text, toggle);
}

/**
 * @param {Overview} overview
 * @param {Status} status
 * @returns {HTMLElement}
 */
function tiles({ node, latency_ms }, status) {
  /** @type {(title: string, value: Child, more?: Child) => HTMLElement} */
  const tile = (title, value, more) => el('div', 'atg-tile', hint(title), el('strong', '', value), more && hint(more));
  /** @type {(title: string, rate: number, total: number) => HTMLElement} */
  const rateTile = (title, rate, total) =>
    tile(title, `${words.bytes(rate)}/s`, _('%s in all').format(words.bytes(total)));
  return el('div', 'atg-tiles',
    tile(_('Current node'), node ? widgets.link('nodes', words.exit(node)) : '–',
      latency_ms !== null && words.latency({ alive: null, latency_ms }).text),
    rateTile(_('Download'), status.bytes_down_per_second, status.bytes_down),
    rateTile(_('Upload'), status.bytes_up_per_second, status.bytes_up),
    tile(_('Sessions'), status.sessions),
    tile(_('Idle sessions'), status.idle_sessions),
    tile(_('Streams'), status.active_streams));
}

/**
 * @param {Overview} overview
 * @returns {Child[]}
 */
function remarks({ status, enabled, starts_at_boot, version, missing_lists }) {
  const uptime = status && _('running for %s').format(words.duration(status.uptime_seconds));
  return [
    enabled && !starts_at_boot && note('warn', _('The service is disabled, so it will not start at boot. Restart enables it.')),
    missing_lists.length > 0 && note('warn',
      _('Some rules match nothing, since these lists are missing: %s.').format(missing_lists.join(', ')),
      ' ', widgets.link('routing', _('Downloaded lists'))),
    ...(status?.warnings ?? []).map((warning) => note('warn', warning)),
    hint([_('Version %s').format(version), uptime].filter(Boolean).join(' · ')),
  ];
}

/**
 * One note for each remedy, so that a subscription's dead nodes do not bury the other faults.
 * @param {Tone} tone
 * @param {Check[]} checks
 * @returns {HTMLElement[]}
 */
function checkNotes(tone, checks) {
  /** @type {(check: Check) => HTMLElement} */
  const line = ({ subject, detail }) => el('div', '', el('strong', '', subject), ': ', ...widgets.prose(detail));
  return [...new Set(checks.map(({ remedy }) => remedy))].map((remedy) => {
    const lines = checks.filter((check) => check.remedy === remedy).map(line);
    const folded = remedy ? lines.splice(CHECKS_SHOWN) : [];
    return note(tone, ...lines,
      folded.length > 0 && el('details', '', el('summary', '', _('%d more').format(folded.length)), ...folded),
      remedy && _('What to do: %s').format(remedy));
  });
}

/**
 * @param {Check[]} checks
 * @returns {Child[]} Failures first, and what passed folded away.
 */
function findings(checks) {
  const failed = checks.filter(({ ok }) => !ok);
  const passed = checks.filter(({ ok, warning }) => ok && !warning);
  return [
    failed.length === 0
      ? note('good', _('No fault was found.'))
      : el('p', '', _('Checks that failed: %d').format(failed.length)),
    ...checkNotes('bad', failed),
    ...checkNotes('warn', checks.filter(({ ok, warning }) => ok && warning)),
    el('details', '', el('summary', '', _('Checks that passed: %d').format(passed.length)),
      ...checkNotes('good', passed)),
  ];
}

/** @returns {HTMLElement} */
function doctorSection() {
  const results = el('div', '');
  /** @type {() => Promise<void>} */
  const examine = async () => {
    widgets.fill(results);
    widgets.fill(results, ...findings((await api.doctor()).checks));
  };
  /** @type {() => void} */
  const restart = () => widgets.dialog(
    _('Restart'), [el('p', '', _('A restart ends all proxied connections. Changed settings do not need one.'))],
    _('Restart'), api.restart);
  return widgets.section(_('Diagnosis'),
    hint(_('Checks the router, the settings and each node, and says how to fix what fails.')),
    el('div', 'atg-row',
      button(_('Run checks'), examine, 'action'),
      config.isWritable() && button(_('Restart'), restart)),
    results);
}

/** @returns {Promise<Child[]>} */
async function dashboard() {
  let isSwitching = false;
  /** @type {(enabled: boolean) => Promise<void>} */
  const setEnabled = async (enabled) => {
    isSwitching = true;
    try {
      await state.refresh();
      // Unchecked, because the switch must work while some other setting is wrong.
      config.set({ enabled: enabled ? '1' : '0' });
      await config.commit();
      await (enabled ? start() : settle((now) => now.state === 'direct'));
    } catch (error) {
      widgets.report(error);
    }
    isSwitching = false;
    await state.refresh();
  };
  const state = await widgets.live(2, async () => {
    if (isSwitching) return [el('div', 'atg-state atg-plain', el('strong', '', _('Applying…')))];
    const overview = await api.overview();
    return [stateCard(overview, setEnabled), overview.status && tiles(overview, overview.status), ...remarks(overview)];
  });
  return [state.element, doctorSection()];
}

/**
 * @param {Overview} overview
 * @returns {HTMLElement}
 */
function welcome(overview) {
  /** @type {() => Promise<void>} */
  const begin = async () => {
    if (!overview.enabled) {
      config.set({ enabled: '1' });
      await config.commit();
    }
    await start();
    location.reload();
  };
  return widgets.section(_('Get started'),
    el('p', '', _('Paste the subscription or the link that your provider gave you. Every device on the LAN is then proxied.')),
    sources.pasteBox(_('Start proxying'), begin),
    hint(widgets.link('file', _('Or use a mihomo or Clash config file'))));
}

return view.extend({
  handleSave: null,
  handleSaveApply: null,
  handleReset: null,

  /** @returns {Promise<HTMLElement>} */
  async render() {
    const [overview] = await Promise.all([api.overview(), config.load()]);
    const isNew = !overview.configured && overview.state === 'direct';
    return isNew && config.isWritable() ? widgets.page(welcome(overview)) : widgets.page(...(await dashboard()));
  },
});
