import assert from 'node:assert/strict';
import { test } from 'node:test';

import { acl, menu, modules, read } from './modules.js';

const source = [...modules.values()].join('\n');
const literals = [...source.matchAll(/\b_\('([^'\\]+)'\)/g)].map(([, text]) => text);
const used = new Set([...literals, ...Object.values(menu).map(({ title }) => title), acl.description]);
const entries = [...read('po/zh_Hans/anytls-gateway.po').matchAll(/^msgid (".+")\nmsgstr (".*")$/gm)]
  .map(([, english, chinese]) => [JSON.parse(english), JSON.parse(chinese)]);

test('every text to translate is a plain literal', () => {
  assert.equal(source.match(/\b_\(/g).length, literals.length);
});

test('each text is translated once, and nothing else is', () => {
  assert.deepEqual(entries.map(([english]) => english).sort(), [...used].sort());
});

test('a translation keeps the placeholders, and holds no markup', () => {
  for (const [english, chinese] of entries) {
    assert.ok(chinese, english);
    assert.deepEqual(chinese.match(/%./g), english.match(/%./g), english);
    assert.doesNotMatch(english + chinese, /[<>]/);
  }
});
