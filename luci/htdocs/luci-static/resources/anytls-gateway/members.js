'use strict';
'require baseclass';

// The members of a group, as the list of nodes shows them.

/**
 * @param {Nodes} all
 * @param {Group | undefined} group Without one, every node.
 * @returns {Member[]}
 */
function of(all, group) {
  if (!group) return all.nodes;
  /** @type {Map<string, Member>} */
  const known = new Map([...all.nodes, ...all.groups].map((member) => [member.name, member]));
  return group.members.map((name) => known.get(name) ?? { name, alive: null, latency_ms: null });
}

/**
 * @param {Member[]} members
 * @param {string} search Words that must all be in the name.
 * @param {boolean} fastestFirst Groups then lead, and nodes that are down come last.
 * @returns {Member[]}
 */
function arrange(members, search, fastestFirst) {
  const wanted = search.toLowerCase().split(/\s+/);
  const found = members.filter(({ name }) => wanted.every((word) => name.toLowerCase().includes(word)));
  /** @type {(member: Member) => number} */
  const rank = (member) => {
    if ('now' in member) return -1;
    return member.alive === false ? Number.MAX_VALUE : (member.latency_ms ?? Number.MAX_SAFE_INTEGER);
  };
  return fastestFirst ? found.sort((a, b) => rank(a) - rank(b)) : found;
}

return baseclass.extend({ of, arrange });
