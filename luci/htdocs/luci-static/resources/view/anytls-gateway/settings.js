'use strict';
'require form';
'require view';
'require anytls-gateway.api as api';
'require anytls-gateway.config as config';
'require anytls-gateway.forms as forms';
'require anytls-gateway.widgets as widgets';

const { el, note } = widgets;

/**
 * A choice that is laid over the YAML file, and can then be left to it.
 * @param {FormSection} section
 * @param {boolean} usesFile
 * @param {{name: string, title: string, help?: string, fallback: string}} field
 * @param {[string, string][]} choices
 * @returns {FormOption}
 */
function overlay(section, usesFile, field, choices) {
  if (!usesFile) return forms.choice(section, field, choices);
  return forms.choice(section, { ...field, fallback: '' }, [['', _('As in the file')], ...choices]);
}

/**
 * @param {FormSection} section
 * @param {Network[]} networks
 * @param {boolean} usesFile
 * @returns {void}
 */
function defineTraffic(section, networks, usesFile) {
  const served = section.option(form.MultiValue, 'network', _('Networks'), _('Devices on these networks are proxied.'));
  // The labels are HTML, which a section's name cannot hold.
  for (const { name, wan, device } of networks) {
    if (!wan && device && device !== 'lo') served.value(name, name);
  }
  served.rmempty = usesFile;
  if (usesFile) served.placeholder = _('As in the file');
  else forms.withDefault(served, ['lan']);

  overlay(section, usesFile, {
    name: 'firewall',
    title: _('Firewall rules'),
    help: _('Parental controls and guest isolation hold for proxied traffic only if the rules are obeyed.'),
    fallback: 'obey',
  }, [['obey', _('Obey them')], ['skip', _('Skip them')]]);
  overlay(section, usesFile, {
    name: 'router',
    title: _('The router’s own traffic'),
    help: _('Such as package updates and dynamic DNS.'),
    fallback: '1',
  }, [['1', _('Follow the rules')], ['0', _('Direct')]]);
  overlay(section, usesFile, {
    name: 'on_failure',
    title: _('If the gateway stops'),
    help: _('Switching it off on the Overview page always lifts the block.'),
    fallback: 'direct',
  }, [['direct', _('Let traffic go direct')], ['block', _('Block proxied traffic')]]);
}

/**
 * @param {FormSection} section
 * @returns {void}
 */
function defineDns(section) {
  forms.choice(section, {
    name: 'dns',
    title: _('Proxied names'),
    help: _('Fake addresses save a lookup, but stop working when the gateway does. Left alone, names are visible to your ISP.'),
    fallback: 'real',
  }, [['real', _('Look up through the node')], ['fake', _('Use fake addresses')], ['off', _('Leave DNS alone')]]);
  const example = 'tcp://1.1.1.1\ntcp://8.8.8.8';
  forms.lines(section, { name: 'proxy_dns', title: _('Servers for proxied names'), example }).depends('dns', 'real');
  const help = _('One a line. By default, those of the WAN.');
  const direct = forms.lines(section,
    { name: 'direct_dns', title: _('Servers for direct names'), example: 'system', help });
  direct.depends('dns', 'real');
  direct.depends('dns', 'fake');
}

/** @returns {string} */
function newSecret() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, '0')).join('');
}

/**
 * @param {FormSection} section
 * @param {boolean} usesFile
 * @returns {void}
 */
function defineDashboard(section, usesFile) {
  overlay(section, usesFile, {
    name: 'dashboard',
    title: _('Clash dashboard'),
    help: _('Shows each connection live. It is downloaded on first use.'),
    fallback: '0',
  }, [['0', _('Disabled')], ['1', _('Enabled')]]);
  forms.withDefault(section.option(form.Value, 'dashboard_port', _('Port')), '9090').depends('dashboard', '1');
  const secret = section.option(form.Value, 'dashboard_secret', _('Password'));
  secret.password = true;
  secret.retain = true;
  secret.default = newSecret();
  secret.depends('dashboard', '1');
}

/**
 * @param {FormSection} section
 * @param {boolean} usesFile
 * @returns {void}
 */
function defineUpkeep(section, usesFile) {
  overlay(section, usesFile, { name: 'log_level', title: _('Log level'), fallback: 'info' }, [
    ['silent', _('Nothing')],
    ['error', _('Errors')],
    ['warning', _('Warnings')],
    ['info', _('Events')],
    ['debug', _('Every connection')],
    ['trace', _('Everything')],
  ]);
  const help = _('Holds downloaded lists and your choice of node. Point it at a disk to spare the flash.');
  const folder = section.option(form.Value, 'state_dir', _('Data folder'), help);
  folder.placeholder = usesFile ? _('As in the file') : '/etc/anytls-gateway';
}

/**
 * @param {Dashboard} dashboard
 * @returns {Child}
 */
function dashboardLink({ port, secret, path }) {
  if (!port) return null;
  // Both common dashboards log in from this fragment, which the browser does not send.
  const login = new URLSearchParams({ hostname: location.hostname, port: String(port), secret: secret ?? '' });
  const href = `http://${location.hostname}:${port}${path}#/setup?${login}`;
  const attributes = { class: 'btn cbi-button cbi-button-action', href, target: '_blank', rel: 'noreferrer' };
  return el('div', 'atg-row', el('a', attributes, _('Open the dashboard')));
}

return view.extend({
  handleSave: null,
  handleSaveApply: null,
  handleReset: null,

  /** @returns {Promise<HTMLElement>} */
  async render() {
    if (!config.isWritable()) return widgets.lockedPage();
    const [overview, { networks }] = await Promise.all([api.overview(), api.networks(), config.load()]);
    const usesFile = overview.mode === 'file';
    const settings = await forms.render(this, (section) => {
      defineTraffic(section(_('Traffic')), networks, usesFile);
      if (!usesFile) defineDns(section(_('DNS')));
      defineDashboard(section(_('Dashboard')), usesFile);
      defineUpkeep(section(_('Log and storage')), usesFile);
    });
    // The form must open whatever is wrong, since it may be the place to put that right.
    const dashboard = overview.running &&
      (await api.dashboard().then(dashboardLink, (error) => note('warn', widgets.messageOf(error))));
    return widgets.page(
      dashboard,
      usesFile && widgets.fileNote(_('What you set here overrides the config file. DNS is set in the file.')),
      settings);
  },
});
