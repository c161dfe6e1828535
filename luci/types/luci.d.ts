// The part of LuCI's API that the pages use. All of it is in OpenWrt 23.05 too.

interface String {
  format(...values: (string | number)[]): string;
}

interface Section {
  '.name': string;
  '.type': string;
  [option: string]: string | string[];
}

interface FormMap {
  section(kind: unknown, name: string, type: string, title?: string, description?: string): FormSection;
  render(): Promise<HTMLElement>;
  save(beforeWriting: () => Promise<void>, silent: boolean): Promise<void>;
  reset(): Promise<void>;
  findElement(attribute: string, value: string): HTMLElement | null;
}

/** Titles and descriptions are HTML, so they take no outside text. */
interface FormSection {
  option(kind: unknown, name: string, title: string, description?: string): FormOption;
}

interface FormOption {
  option: string;
  default: string;
  placeholder: string;
  widget: string;
  orientation: string;
  rows: number;
  password: boolean;
  retain: boolean;
  rmempty: boolean;
  value(key: string, label: string): void;
  depends(option: string, value: string): void;
  load(section: string): string | string[] | null;
  write(section: string, value: string): void;
}

interface View {
  handleSave: (() => Promise<unknown>) | null;
  handleSaveApply: ((event: Event, mode: string) => Promise<unknown>) | null;
  handleReset: (() => unknown) | null;
  addFooter?(): Node | null;
}

declare function _(text: string): string;
declare function E(tag: string, attributes: object, children: (Node | string | number)[]): HTMLElement;

declare const L: {
  env: { sessionid: string; cgi_base: string; resource_version: string };
  url(path: string): string;
  resource(path: string): string;
  toArray(value: string | string[] | null | undefined): string[];
  hasViewPermission(): boolean | null;
};

declare module 'baseclass' {
  export function extend<Members>(members: Members): Members;
}

declare module 'view' {
  export function extend<Members extends View>(members: Members & ThisType<View>): Members;
}

declare module 'rpc' {
  export function declare(call: {
    object: string;
    method: string;
    params?: string[];
    reject: true;
  }): (...values: unknown[]) => Promise<any>;
}

declare module 'request' {
  export function post(url: string, body: FormData): Promise<{ ok: boolean; statusText: string; json(): any }>;
}

declare module 'poll' {
  export function add(task: () => Promise<unknown>, seconds: number): void;
}

declare module 'uci' {
  export function load(config: string): Promise<unknown>;
  export function unload(config: string): void;
  export function save(): Promise<unknown>;
  export function sections(config: string): Section[];
  export function get(config: string, section: string, option: string): string | string[] | null;
  export function set(config: string, section: string, option: string, value: string | string[] | null): void;
  export function add(config: string, type: string, name?: string): string;
  export function remove(config: string, section: string): void;
}

declare module 'ui' {
  export function showModal(title: Child[], children: Node[]): void;
  export function hideModal(): void;
  export function addNotification(title: null, children: Node[], kind: string): HTMLElement;
  export function createHandlerFn(context: object, handler: () => unknown): (event: Event) => void;
  export const changes: { init(): Promise<unknown>; apply(checked: boolean): void };
}

declare module 'form' {
  export const Map: new (config: string) => FormMap;
  export const NamedSection: unknown, Value: unknown, ListValue: unknown, MultiValue: unknown;
  export const TextValue: unknown, Flag: unknown;
}
