'use strict';
'require baseclass';

// Numbers and states as the pages word them.

const UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB'];
const DAY = 86400;
const EXPIRY_WARNING = 7 * DAY;
const SLOW_MS = 400;

/**
 * @param {number} count
 * @returns {string}
 */
function bytes(count) {
  let unit = 0;
  for (; count >= 1000 && unit < UNITS.length - 1; unit++) count /= 1024;
  return `${count.toFixed(unit > 0 && count < 100 ? 1 : 0)} ${UNITS[unit]}`;
}

/**
 * @param {number} seconds
 * @returns {string}
 */
function duration(seconds) {
  if (seconds >= 2 * DAY) return _('%d days').format(Math.floor(seconds / DAY));
  if (seconds >= 3600) return _('%d h').format(Math.floor(seconds / 3600));
  return _('%d min').format(Math.floor(seconds / 60));
}

/**
 * @param {number} seconds Negative if the router's clock is ahead of the browser's.
 * @returns {string}
 */
function ago(seconds) {
  return seconds < 60 ? _('just now') : _('%s ago').format(duration(seconds));
}

/**
 * @param {Overview} overview
 * @returns {{tone: Tone, title: string, cause: string, effect: string}}
 */
function state(overview) {
  /** @type {Record<Overview['state'], [Tone, string, string]>} */
  const states = {
    proxying: ['good', _('Proxying'), _('Traffic follows your rules.')],
    last_good: ['warn', _('Running on the last good settings'), _('The last ones that worked are in use.')],
    failing: ['bad', _('No working node'), _('Proxied sites cannot be reached.')],
    direct: ['warn', _('Direct'), _('Traffic goes straight to the internet.')],
    blocked: ['bad', _('Blocked'), _('Traffic that would be proxied is dropped.')],
  };
  /** @type {Record<string, string>} */
  const causes = {
    bad_config: _('The settings have a mistake.'),
    no_nodes: _('No subscription has given a node yet.'),
    nodes_down: _('The chosen nodes do not answer.'),
    no_interface: _('None of the chosen networks is up.'),
    direct_selected: _('Direct is selected in place of a node.'),
    disabled: _('The gateway is switched off.'),
    unconfigured: _('No node has been added.'),
    stopped: _('The gateway is not running.'),
  };
  const [tone, title, effect] = states[overview.state];
  const cause = overview.cause ? (causes[overview.cause] ?? overview.cause) : '';
  const isMeant = overview.state === 'direct' && ['disabled', 'unconfigured'].includes(overview.cause ?? '');
  return { tone: isMeant ? 'plain' : tone, title, cause, effect };
}

/**
 * @param {{alive: boolean | null, latency_ms: number | null}} node
 * @returns {{tone: Tone, text: string}}
 */
function latency({ alive, latency_ms }) {
  if (alive === false) return { tone: 'bad', text: _('down') };
  if (typeof latency_ms !== 'number') return { tone: 'plain', text: '–' };
  return { tone: latency_ms < SLOW_MS ? 'good' : 'warn', text: `${latency_ms} ms` };
}

/**
 * @param {Quota} quota
 * @returns {{tone: Tone, text: string, share: number | null}} No share where there is no limit.
 */
function usage({ upload, download, total }) {
  const used = upload + download;
  if (!total) return { tone: 'plain', text: _('%s used').format(bytes(used)), share: null };
  const share = Math.min(used / total, 1);
  const tone = share === 1 ? 'bad' : share >= 0.9 ? 'warn' : 'plain';
  return { tone, text: _('%s of %s used').format(bytes(used), bytes(total)), share };
}

/**
 * @param {number} expire
 * @param {number} now Both in seconds since 1970.
 * @returns {{tone: Tone, text: string}}
 */
function expiry(expire, now) {
  const date = new Date(expire * 1000).toLocaleDateString('sv'); // Swedish writes 2031-12-31.
  if (expire <= now) return { tone: 'bad', text: _('Expired on %s').format(date) };
  return { tone: expire - now < EXPIRY_WARNING ? 'warn' : 'plain', text: _('Expires on %s').format(date) };
}

/**
 * @param {List} list
 * @returns {{tone: Tone, text: string}}
 */
function listState(list) {
  if (list.updating) return { tone: 'plain', text: _('Downloading…') };
  if (list.missing) return { tone: 'bad', text: _('Missing, so its rules match nothing') };
  if (list.last_error) return { tone: 'warn', text: _('Update failed; the old copy is in use') };
  return { tone: 'good', text: _('In use') };
}

/**
 * The name of a node, a group or a built-in target.
 * @param {string} name
 * @returns {string}
 */
function exit(name) {
  if (name === 'DIRECT') return _('Direct');
  if (name === 'REJECT' || name === 'REJECT-DROP') return _('Blocked');
  return name === 'Automatic' ? _('Automatic') : name;
}

/**
 * Splits a line of `logread`. One of another shape is all text.
 * @param {string} line
 * @returns {{tone: Tone, time: string, text: string}}
 */
function logLine(line) {
  const parts = line.match(/^\w+ (\w+ +\d+ [\d:]+) \d+ \w+\.(\w+) [^ ]+: (.*)$/s);
  if (!parts) return { tone: 'plain', time: '', text: line };
  const [, time, level, text] = parts;
  const isError = ['err', 'crit', 'alert', 'emerg'].includes(level);
  return { tone: isError ? 'bad' : level === 'warn' ? 'warn' : 'plain', time, text };
}

return baseclass.extend({ bytes, duration, ago, state, latency, usage, expiry, listState, exit, logLine });
