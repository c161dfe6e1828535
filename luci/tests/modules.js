// The pages' source files, and what each requires.

import { readFileSync, readdirSync } from 'node:fs';

const RESOURCES = 'htdocs/luci-static/resources';
export const REQUIRE = /^'require ([\w.-]+)(?: as (\w+))?';$/gm;

/**
 * @param {string} path From the folder `luci`.
 * @returns {string}
 */
export function read(path) {
  return readFileSync(new URL(`../${path}`, import.meta.url), 'utf8');
}

/** @type {Map<string, string>} Source text, by the name that LuCI knows it by. */
export const modules = new Map(['anytls-gateway', 'view/anytls-gateway'].flatMap((folder) =>
  readdirSync(new URL(`../${RESOURCES}/${folder}`, import.meta.url))
    .filter((file) => file.endsWith('.js'))
    .map((file) => [`${folder}/${file.slice(0, -3)}`.replaceAll('/', '.'), read(`${RESOURCES}/${folder}/${file}`)])));

export const menu = JSON.parse(read('root/usr/share/luci/menu.d/luci-app-anytls-gateway.json'));
export const [acl] = Object.values(JSON.parse(read('root/usr/share/rpcd/acl.d/luci-app-anytls-gateway.json')));
