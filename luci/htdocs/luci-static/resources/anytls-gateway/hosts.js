'use strict';
'require baseclass';
'require anytls-gateway.config as config';

// The devices that the router knows, and their policies.

const NODE = 'node:';

/**
 * @param {Section} section
 * @returns {string}
 */
function policyOf(section) {
  if (!config.isEnabled(section)) return 'rules';
  return section.policy === 'node' ? NODE + section.node : String(section.policy ?? 'rules');
}

/**
 * @param {Lease[]} leases
 * @param {Device[]} devices
 * @param {Section[]} sections
 * @returns {Host[]} One for each MAC address, named ones first.
 */
function merge(leases, devices, sections) {
  /** @type {Map<string, Host>} */
  const found = new Map();
  /** @type {(written: string | null | undefined, address?: string) => Host} */
  const host = (written, address) => {
    const mac = written?.toUpperCase().replaceAll('-', ':') ?? null;
    const key = mac ?? address ?? '';
    const known = found.get(key) ?? { mac, name: null, address: null, traffic: null, section: null, policy: 'rules' };
    known.address ??= address ?? null;
    found.set(key, known);
    return known;
  };
  for (const traffic of devices) {
    Object.assign(host(traffic.mac, traffic.addresses[0]), { traffic, name: traffic.name });
  }
  for (const lease of leases) host(lease.macaddr, lease.ipaddr).name ??= lease.hostname ?? null;
  for (const section of sections.filter(({ mac }) => mac)) {
    const known = host(String(section.mac));
    Object.assign(known, { section: section['.name'], policy: policyOf(section), name: section.name ?? known.name });
  }
  const { compare } = new Intl.Collator(undefined, { numeric: true });
  return [...found.values()].sort((a, b) => Number(!a.name) - Number(!b.name) || compare(label(a), label(b)));
}

/**
 * @param {Host} host
 * @returns {string}
 */
function label(host) {
  return host.name ?? host.address ?? host.mac ?? '';
}

/**
 * @param {Host} host
 * @param {string} policy
 * @returns {string | null} The device's section, if it needs one.
 */
function setPolicy(host, policy) {
  if (policy === host.policy) return host.section;
  if (policy === 'rules') {
    if (host.section) config.remove(host.section);
    return null;
  }
  const section = host.section ?? config.add('device');
  const node = policy.startsWith(NODE) ? policy.slice(NODE.length) : null;
  // The name is kept for the time when the device is away and its lease has ended.
  config.set({ mac: host.mac, name: host.name, enabled: null, policy: node ? 'node' : policy, node }, section);
  return section;
}

return baseclass.extend({ NODE, merge, label, setPolicy });
