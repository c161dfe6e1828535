import assert from 'node:assert/strict';
import { cpSync, mkdtempSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import ts from 'typescript';

import { REQUIRE, modules } from './modules.js';

/**
 * Rewrites LuCI's `require` and `return` as a standard module's, line for line.
 * @param {string} source
 * @returns {string}
 */
function asStandardModule(source) {
  const asImport = (line, name, alias) =>
    (modules.has(name) ? `import ${alias} from './${name}.js';` : `import * as ${name} from '${name}';`);
  return source.replace(REQUIRE, asImport).replace(/^return /m, 'export default ');
}

test('the JSDoc types hold', (context) => {
  const folder = mkdtempSync(join(tmpdir(), 'luci-types-'));
  context.after(() => rmSync(folder, { recursive: true }));
  cpSync(new URL('../types', import.meta.url), folder, { recursive: true });
  modules.forEach((source, name) => writeFileSync(join(folder, `${name}.js`), asStandardModule(source)));
  const program = ts.createProgram(readdirSync(folder).map((file) => join(folder, file)), {
    checkJs: true,
    strict: true,
    noEmit: true,
    noUnusedLocals: true,
    skipDefaultLibCheck: true,
    types: [],
    target: ts.ScriptTarget.ES2021,
  });
  const host = { getCanonicalFileName: String, getCurrentDirectory: () => folder, getNewLine: () => '\n' };
  const problems = ts.formatDiagnostics(ts.getPreEmitDiagnostics(program), host);
  assert.ok(problems === '', problems);
});
