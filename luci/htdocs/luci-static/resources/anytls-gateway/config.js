'use strict';
'require baseclass';
'require uci';
'require ui';
'require anytls-gateway.api as api';

// /etc/config/anytls-gateway. Nothing is saved to it that the gateway has not checked.

const CONFIG = 'anytls-gateway';
const MAIN = 'main';

/** The gateway's refusal of some settings. */
class Refusal extends Error {
  /** @param {Mistake[]} mistakes */
  constructor(mistakes) {
    super(mistakes.map(({ message }) => message).join('\n'));
    this.mistakes = mistakes;
  }
}

/**
 * The file holds passwords, so a user who may not write it may not read it either.
 * @returns {boolean}
 */
function isWritable() {
  return L.hasViewPermission() === true;
}

/**
 * Reads the settings, and drops the changes that were not saved.
 * @returns {Promise<void>}
 */
async function load() {
  if (!isWritable()) return;
  uci.unload(CONFIG);
  await loaded();
  if (sections('gateway').length === 0) uci.add(CONFIG, 'gateway', MAIN);
}

/**
 * Waits out a `load`, during which there seem to be no settings.
 * @returns {Promise<void>}
 */
async function loaded() {
  if (isWritable()) await uci.load(CONFIG);
}

/**
 * @param {string} [type]
 * @returns {Section[]} With the changes that are not saved yet.
 */
function sections(type) {
  const found = uci.sections(CONFIG).filter((section) => !type || section['.type'] === type);
  // LuCI leaves the options that were unset in its list.
  for (const section of found) {
    for (const option of Object.keys(section)) {
      if (!option.startsWith('.') && !uci.get(CONFIG, section['.name'], option)) delete section[option];
    }
  }
  return found;
}

/**
 * @param {string} option
 * @param {string} [section]
 * @returns {string | string[] | null}
 */
function get(option, section = MAIN) {
  return uci.get(CONFIG, section, option) ?? null;
}

/**
 * @param {Record<string, string | string[] | null>} options Null or an empty string unsets one.
 * @param {string} [section]
 * @returns {void}
 */
function set(options, section = MAIN) {
  for (const [option, value] of Object.entries(options)) uci.set(CONFIG, section, option, value || null);
}

/**
 * @param {string} type
 * @returns {string} The new section's name.
 */
function add(type) {
  return uci.add(CONFIG, type);
}

/**
 * @param {string} section
 * @returns {void}
 */
function remove(section) {
  uci.remove(CONFIG, section);
}

/**
 * @param {Section} section
 * @returns {boolean}
 */
function isEnabled(section) {
  return !['0', 'no', 'off', 'false', 'disabled'].includes(String(section.enabled));
}

/**
 * Throws a `Refusal` if the gateway would not take the settings, and then forgets the changes.
 * @returns {Promise<void>}
 */
async function check() {
  try {
    const verdict = await api.checkSettings(sections());
    if (!verdict.ok) throw new Refusal(verdict.errors);
  } catch (error) {
    await load();
    throw error;
  }
}

/**
 * Keeps the changes for LuCI's next apply.
 * @returns {Promise<void>}
 */
async function save() {
  await uci.save();
  await load();
}

/**
 * Applies the changes at once. Those to other configs, such as the network's, go on waiting.
 * @returns {Promise<void>}
 */
async function commit() {
  await uci.save();
  await api.commit(CONFIG);
  await Promise.all([load(), ui.changes.init()]);
}

return baseclass.extend({
  CONFIG, MAIN, isWritable, load, loaded, sections, get, set, add, remove, isEnabled, check, save, commit,

  /**
   * @param {unknown} error
   * @returns {Mistake[]} None unless the error came from `check`.
   */
  mistakesOf: (error) => (error instanceof Refusal ? error.mistakes : []),
});
