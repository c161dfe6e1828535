import assert from 'node:assert/strict';
import { test } from 'node:test';

import { browser } from './browser.js';
import { REQUIRE, acl, menu, modules, read } from './modules.js';

/**
 * @param {string} heading Of a table in the manual.
 * @returns {string[]} Its first column.
 */
function documented(heading) {
  const table = read('../docs/uci.md').split(`| ${heading} |`)[1].split('\n\n')[0];
  return [...table.matchAll(/^\| `(\w+)`/gm)].map(([, name]) => name).sort();
}

test('the ACL grants exactly the calls that the pages declare', () => {
  const page = browser();
  page.module('api');
  const granted = [acl.read, acl.write].flatMap(({ ubus }) =>
    Object.entries(ubus).flatMap(([object, methods]) => methods.map((method) => `${object} ${method}`)));
  assert.deepEqual(page.declared.map(({ object, method }) => `${object} ${method}`).sort(), granted.sort());
});

test('only api.js talks to the router, and only config.js to UCI', () => {
  const owners = { rpc: 'api', request: 'api', uci: 'config', fs: 'nobody', network: 'nobody' };
  for (const [name, source] of modules) {
    for (const [, needed] of source.matchAll(REQUIRE)) {
      if (owners[needed]) assert.equal(name, `anytls-gateway.${owners[needed]}`, `${name} requires ${needed}`);
    }
  }
});

test('each call is under the access that the manual gives it', () => {
  assert.deepEqual([...acl.read.ubus['anytls-gateway']].sort(), documented('Read call'));
  assert.deepEqual([...acl.write.ubus['anytls-gateway']].sort(), documented('Write call'));
});

test('read access reaches neither UCI nor a file', () => {
  assert.deepEqual(Object.keys(acl.read), ['ubus']);
  assert.deepEqual(Object.keys(acl.read.ubus), ['anytls-gateway', 'luci-rpc']);
});

test('the one file that may be written is the one that is uploaded', async () => {
  const page = browser({ answers: { check_file: {} } });
  await page.module('api').checkFile('');
  assert.deepEqual(acl.write.file, { [page.uploads[0].path]: ['write'] });
});

test('the menu has every view', () => {
  const paths = Object.values(menu).flatMap(({ action }) => action.path ?? []);
  const views = [...modules.keys()].filter((name) => name.startsWith('view.'));
  assert.deepEqual(paths.map((path) => `view.${path.replace('/', '.')}`).sort(), views.sort());
});
