import assert from 'node:assert/strict';
import { test } from 'node:test';

import { browser } from './browser.js';

const MARKUP = '<i>x</i>';
const MAC = 'AA:00:00:00:00:01';
const FAILURE = { source: '10.0.0.1:5', name: MARKUP, port: 1, exit: MARKUP, error: MARKUP, seconds_ago: 1, count: 1 };
const RATES = { bytes_up: 0, bytes_down: 0, bytes_up_per_second: 0, bytes_down_per_second: 0 };
const TRAFFIC = { direct_up: 0, direct_down: 0, proxied_up: 0, proxied_down: 0 };

/** A running gateway whose every outside text is markup. */
const RUNNING = {
  overview: {
    state: 'proxying', detail: MARKUP, enabled: true, mode: 'simple', configured: true, running: true, node: MARKUP,
    missing_lists: [MARKUP],
    status: { ...RATES, sessions: 3, idle_sessions: 0, active_streams: 5, warnings: [MARKUP] },
  },
  nodes: {
    main: 'Proxy',
    groups: [{ name: 'Proxy', type: 'select', members: ['tokyo', MARKUP], now: MARKUP }],
    nodes: [{ name: 'tokyo' }, { name: MARKUP, alive: false, last_error: MARKUP }],
    providers: [{ name: MARKUP, nodes: [], skipped: [{ reason: MARKUP, count: 1 }], last_error: MARKUP }],
  },
  lists: { lists: [{ name: MARKUP, source: MARKUP, last_error: MARKUP, warnings: [MARKUP] }] },
  devices: { devices: [{ name: MARKUP, mac: MAC, addresses: ['10.0.0.1'], ...TRAFFIC }] },
  getDHCPLeases: {},
  failures: { failures: [FAILURE] },
  explain: { name: MARKUP, rule: MARKUP, exit: MARKUP, failures: [FAILURE] },
  log: { lines: [MARKUP] },
  doctor: { job: 'doctor' },
  job: { result: { checks: [{ subject: MARKUP, ok: false, detail: MARKUP, remedy: MARKUP }] } },
  read_file: { text: 'a\nb\nc' },
  select: {},
};
const NEW = { overview: { state: 'direct', cause: 'unconfigured', enabled: true, mode: 'simple', configured: false } };
const link = (name, value) => ({ '.name': name, '.type': 'node', link: value });
const refusal = (mistake) => ({ ok: false, warnings: [], errors: [{ message: MARKUP, ...mistake }] });

for (const [name, button] of [['overview', 'Run checks'], ['nodes'], ['routing', 'Look up'], ['devices'], ['log']]) {
  test(`${name} needs only read access, and shows outside text as text`, async () => {
    const page = browser({ answers: RUNNING, writable: false });
    const view = await page.open(name);
    if (button) await page.click(button);
    await page.poll();
    assert.deepEqual(page.refused, []);
    assert.equal(view.handleSaveApply, null);
    assert.ok(page.text().includes(MARKUP));
    assert.doesNotMatch(page.text(), /Cannot read|Update$|Restart$|Remove/);
    assert.equal(page.document.querySelector('i'), null);
  });
}

for (const name of ['settings', 'file']) {
  test(`${name} asks nothing without write access`, async () => {
    const page = browser({ writable: false });
    await page.open(name);
    assert.match(page.text(), /needs write access/);
    assert.deepEqual(page.calls, []);
  });
}

test('a new user pastes one thing, and it is applied', async () => {
  const page = browser({ answers: NEW });
  await page.open('overview');
  page.document.querySelector('textarea').value = 'https://provider.example/?token=1';
  await page.click('Start');
  assert.deepEqual(page.uci.committed, [
    { '.name': 'main', '.type': 'gateway', mode: 'simple' },
    { '.name': 'new1', '.type': 'subscription', name: 'Subscription 1', url: 'https://provider.example/?token=1' },
  ]);
  assert.deepEqual(page.calls.at(-1), ['reload page']);
});

test('a refused link is explained beside its box, and does not linger', async () => {
  const page = browser({ answers: { ...RUNNING, check_settings: refusal({ section: 'new1', option: 'link' }) } });
  await page.open('nodes');
  const box = page.document.querySelector('textarea');
  box.value = 'anytls://wrong';
  await page.click('Add');
  assert.equal(box.parentNode.nextSibling.textContent, MARKUP);
  assert.equal(page.uci.saved.length, 1);

  page.answers.check_settings = { ok: true };
  box.value = 'anytls://p@right';
  await page.click('Add');
  assert.deepEqual(page.uci.committed.slice(1), [link('new2', 'anytls://p@right')]);
  assert.equal(page.text('.atg-mistake'), '');
});

test('a link is removed by the name that its section has now', async () => {
  const page = browser({ answers: RUNNING, sections: [link('old', `anytls://secret@a#${MARKUP}`)] });
  await page.open('nodes');
  page.uci.saved[1]['.name'] = 'renamed';
  await page.module('config').load();
  await page.poll();
  await page.click('Remove');
  assert.doesNotMatch(page.document.body.innerHTML, /secret|<i>x<\/i></);
  await page.click('Remove');
  assert.deepEqual(page.uci.committed.map((section) => section['.name']), ['main']);
});

test('nothing can be added beside a YAML file that is in use', async () => {
  const page = browser({ answers: { ...RUNNING, overview: { ...RUNNING.overview, mode: 'file' } } });
  await page.open('nodes');
  assert.equal(page.document.querySelector('textarea'), null);
  await page.click('tokyo');
  assert.deepEqual(page.calls.find(([method]) => method === 'select')[1], { group: 'Proxy', member: 'tokyo' });
});

test('the switch works while the settings are wrong', async () => {
  const page = browser({ answers: { ...RUNNING, check_settings: refusal({}) } });
  await page.open('overview');
  await page.click('Enable');
  assert.equal(page.uci.committed[0].enabled, '0');
});

test('the switch waits out a gateway that hangs up as it stops', async () => {
  const page = browser({ answers: RUNNING });
  await page.open('overview');
  const between = [{ error: 'hung up' }, { ...RUNNING.overview, state: 'blocked' }];
  page.answers.overview = () => between.shift() ?? { ...RUNNING.overview, state: 'direct' };
  await page.click('Enable');
  assert.equal(page.text('.atg-state strong, .atg-report'), 'Direct');
});

test('a service that procd has forgotten is started by the button and by the switch', async () => {
  for (const [label, enabled] of [['Start', true], ['Enable', false]]) {
    const overview = { ...RUNNING.overview, state: 'direct', cause: 'stopped', enabled, running: false, status: null };
    const page = browser({ answers: { overview, restart: { job: 'restart' }, job: {} } });
    await page.open('overview');
    await page.click(label);
    assert.equal(page.calls.filter(([method]) => method === 'restart').length, 1, label);
  }
});

test('an overview that cannot be had replaces the last one', async () => {
  const page = browser({ answers: RUNNING });
  await page.open('overview');
  assert.equal(page.text('.atg-state strong'), 'Proxying');
  page.answers.overview = { error: 'no answer' };
  await page.poll();
  assert.equal(page.text('.atg-state, .atg-bad'), 'no answer');
});

test('the overview says when the rules lack a list', async () => {
  const overview = { ...RUNNING.overview, missing_lists: ['geosite', 'geoip'] };
  const page = browser({ answers: { overview } });
  await page.open('overview');
  assert.match(page.text('.atg-warn'), /missing: geosite, geoip/);
  overview.missing_lists = [];
  await page.poll();
  assert.doesNotMatch(page.text(), /missing/);
});

test('many dead nodes make one note, and do not bury another fault', async () => {
  const dead = Array.from({ length: 200 }, (_, n) =>
    ({ subject: `node ${n}`, detail: 'refused', remedy: 'try `port`' }));
  const checks = [...dead, { subject: 'clock', detail: 'wrong', remedy: `set \`${MARKUP}\`` }];
  const page = browser({ answers: { ...RUNNING, job: { result: { checks } } } });
  await page.open('overview');
  await page.click('Run checks');
  assert.equal(page.text('.atg-bad > div > strong'), 'node 0|node 1|node 2|clock');
  assert.equal(page.text('.atg-bad summary'), '197 more');
  assert.equal(page.text('.atg-bad code'), `port|${MARKUP}`);
});

test('a slow call is followed to its end, or its error', async () => {
  const states = [{ running: true }, { result: 7 }, { running: true }, { error: 'too long' }];
  const api = browser({ answers: { test: { job: 'test' }, job: () => states.shift() } }).module('api');
  assert.equal(await api.test(), 7);
  await assert.rejects(api.test(), /too long/);
});

test('an answer that rpcd loses is asked for again, but no job is started twice', async () => {
  const failing = (code, times, answer) => () => {
    if (times-- > 0) throw new Error(`RPC call failed with ubus code ${code}: text`);
    return answer;
  };
  const page = browser({ answers: {
    overview: failing(5, 2, { state: 'direct' }),
    write_file: failing(2, 1, { ok: true }),
    test: failing(5, 1),
    job: { result: 7 },
    nodes: failing(5, Infinity),
    lists: failing(6, 1, {}),
  } });
  const api = page.module('api');
  assert.equal((await api.overview()).state, 'direct');
  assert.equal((await api.writeFile('a')).ok, true);
  assert.equal(page.uploads.length, 2);
  assert.equal(await api.test(), 7);
  assert.equal(page.calls.filter(([method]) => method === 'test').length, 1);
  await assert.rejects(api.nodes(), /code 5/);
  await assert.rejects(api.lists(), /code 6/);
});

test('a device’s policy is checked as it will be saved, and applied only if it passes', async () => {
  const sections = [{ '.name': 'tv', '.type': 'device', mac: MAC, name: 'tv', policy: 'node', node: 'gone' }];
  const page = browser({ answers: { ...RUNNING, check_settings: refusal({ section: 'tv' }) }, sections });
  const view = await page.open('devices');
  const select = () => page.document.querySelector('select');
  assert.equal(select().value, 'node:gone');
  select().value = 'block';
  await page.poll();
  await view.handleSaveApply(null, '0');
  assert.equal(select().nextSibling.textContent, MARKUP);
  assert.deepEqual([page.applied, page.uci.saved.slice(1)], [[], sections]);

  page.answers.check_settings = { ok: true };
  await view.handleSaveApply(null, '0');
  const blocked = { '.name': 'tv', '.type': 'device', mac: MAC, name: 'tv', policy: 'block' };
  assert.deepEqual(page.calls.findLast(([method]) => method === 'check_settings')[1].sections[1], blocked);
  assert.deepEqual([page.applied, page.uci.saved[1]], [[true], blocked]);

  select().value = 'rules';
  await view.handleSave();
  assert.equal(page.uci.saved.length, 1);
});

test('a file’s mistake is marked at its line, and only a good file is put to use', async () => {
  const page = browser({ answers: { ...RUNNING, write_file: refusal({ line: 2 }) } });
  await page.open('file');
  await page.click('Save and use');
  assert.equal(page.text('mark'), '2\n');
  assert.equal(page.text('.atg-bad'), `Line 2 ${MARKUP}`);
  assert.equal(page.uci.committed[0].mode, undefined);

  page.answers.write_file = { ok: true, errors: [], warnings: [] };
  await page.click('Save and use');
  assert.equal(page.uploads.at(-1).text, 'a\nb\nc');
  assert.equal(page.uci.committed[0].mode, 'file');
  assert.equal(page.text('mark'), '');
});
