import assert from 'node:assert/strict';
import { test } from 'node:test';

import { browser } from './browser.js';
import { read } from './modules.js';

const [words, sources, hosts, members, editor, forms] =
  ['words', 'sources', 'hosts', 'members', 'editor', 'forms'].map(browser().module);

test('sizes have three digits at most', () => {
  assert.deepEqual([0, 999, 1000, 150 << 10, 5 * 2 ** 30].map(words.bytes),
    ['0 B', '999 B', '1.0 KiB', '150 KiB', '5.0 GiB']);
});

test('a time in the future is just now', () => {
  assert.deepEqual([-500, 60, 7200, 200000].map(words.ago), ['just now', '1 min ago', '2 h ago', '2 days ago']);
});

test('every state and cause in the manual has its words', () => {
  const table = read('../docs/uci.md').split('| `state` | `cause` | Traffic |')[1].split('\n\n')[0];
  const rows = [...table.matchAll(/^\| `(\w+)` \|([^|]+)\|/gm)];
  assert.ok(rows.length >= 6);
  for (const [, state, causes] of rows) {
    assert.equal(words.state({ state }).tone === 'good', state === 'proxying');
    for (const [, cause] of causes.matchAll(/`(\w+)`/g)) assert.match(words.state({ state, cause }).cause, /\.$/);
  }
});

test('being switched off is a fault only if a block remains', () => {
  assert.equal(words.state({ state: 'direct', cause: 'disabled' }).tone, 'plain');
  assert.equal(words.state({ state: 'direct', cause: 'stopped' }).tone, 'warn');
  assert.equal(words.state({ state: 'blocked', cause: 'disabled' }).tone, 'bad');
});

test('a quota warns before it runs out or expires', () => {
  const usage = (download, total) => words.usage({ upload: 10, download, total });
  assert.deepEqual([usage(40, 100), usage(80, 100), usage(200, 100), usage(5, 0)].map((it) => [it.tone, it.share]),
    [['plain', 0.5], ['warn', 0.9], ['bad', 1], ['plain', null]]);
  assert.deepEqual([30, 3, -1].map((days) => words.expiry(2e9 + days * 86400, 2e9).tone), ['plain', 'warn', 'bad']);
});

test('a log line gives its time, level and text', () => {
  assert.deepEqual(words.logLine('Mon Jan  5 10:00:00 2026 daemon.warn anytls-gateway[7]: node a: down'),
    { tone: 'warn', time: 'Jan  5 10:00:00', text: 'node a: down' });
  assert.deepEqual(words.logLine('odd'), { tone: 'plain', time: '', text: 'odd' });
});

test('pasted text becomes links and subscriptions', () => {
  const text = ' anytls://p@a#My node\r\n\nHTTPS://b/?url=x\nclash://install-config?url=https%3A%2F%2Fc%2F&n=c\n';
  assert.deepEqual(sources.parse(text + text).map(({ type, value }) => [type, value]),
    [['node', 'anytls://p@a#My node'], ['subscription', 'HTTPS://b/?url=x'], ['subscription', 'https://c/']]);
  assert.throws(() => sources.parse(' \n'), /Paste/);
  assert.throws(() => sources.parse('vmess://abc'), /starts with vmess:/);
  assert.throws(() => sources.parse('example.com'), /Expected a link/);
});

test('a link is described without its password', () => {
  const described = {
    'anytls://secret@a.example:443/?sni=b#%E4%B8%9C%E4%BA%AC @1': { name: '东京 @1', server: 'a.example:443' },
    'anytls://se@cret@[::1]:8443': { name: '[::1]:8443', server: '[::1]:8443' },
    'anytls://secret@a#100%': { name: '100%', server: 'a' },
    'anytls://secret': { name: '', server: '' },
  };
  for (const [link, expected] of Object.entries(described)) assert.deepEqual(sources.describeLink(link), expected);
});

test('a list may be pasted with any separator', () => {
  assert.deepEqual(forms.splitEntries(' a.com\r\nb.com, c.com，a.com\n\n'), ['a.com', 'b.com', 'c.com']);
});

test('a device is one row, however its MAC address is written', () => {
  const merged = hosts.merge(
    [{ macaddr: 'AA:00:00:00:00:01', ipaddr: '10.0.0.1', hostname: 'tv' }],
    [{ mac: 'aa:00:00:00:00:01', addresses: ['10.0.0.1'] }, { mac: null, addresses: ['10.9.0.2'] }],
    [
      { '.name': 'a', mac: 'aa-00-00-00-00-01', policy: 'node', node: 'direct' },
      { '.name': 'b', mac: 'aa:00:00:00:00:02', name: 'away', policy: 'block', enabled: '0' },
    ]);
  assert.deepEqual(merged.map((host) => [hosts.label(host), host.policy, host.section]),
    [['away', 'rules', 'b'], ['tv', 'node:direct', 'a'], ['10.9.0.2', 'rules', null]]);
});

test('members are searched by words and sorted by latency', () => {
  const node = (name, alive, latency_ms) => ({ name, alive, latency_ms });
  const nodes = [node('HK down', false, 1), node('HK new', null, null), node('HK 2', true, 90), node('JP 2', true, 0)];
  const all = members.of({ nodes, groups: [{ name: 'auto', now: 'JP 2', latency_ms: 500 }] },
    { members: [...nodes.map(({ name }) => name), 'auto', 'DIRECT'] });
  const names = (search, fastestFirst) => members.arrange(all, search, fastestFirst).map(({ name }) => name);
  assert.deepEqual(names('', true), ['auto', 'JP 2', 'HK 2', 'HK new', 'DIRECT', 'HK down']);
  assert.deepEqual(names(' 2 hk', false), ['HK 2']);
});

test('a file is read as editors save it, or refused', async () => {
  const readText = (bytes) => editor.readText(new Blob([bytes]));
  assert.equal(await readText(Buffer.from('\ufeff东京')), '东京');
  assert.equal(await readText(Buffer.from('\ufeff东京', 'utf16le')), '东京');
  assert.equal(await readText(Buffer.from('\ufeff东京', 'utf16le').swap16()), '东京');
  await assert.rejects(readText(Buffer.from([0xb6, 0xab, 0xbe, 0xa9])), /not UTF-8/);
  await assert.rejects(readText(Buffer.alloc(512 * 1024 + 1)), /larger/);
});

test('a line past the end is the last one', () => {
  assert.deepEqual([1, 2, 9].map((line) => editor.endOfLine('ab\nc\ndef', line)), [2, 4, 8]);
});
