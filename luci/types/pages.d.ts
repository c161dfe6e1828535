// What the pages' modules pass to each other.

/** A string is always shown as text. What is false or absent is left out. */
type Child = Node | string | number | false | null | undefined;

type Tone = 'good' | 'warn' | 'bad' | 'plain';

/** A UCI section of type `node` or `subscription`, before it is added. */
interface Source {
  type: 'node' | 'subscription';
  option: 'link' | 'url';
  value: string;
}

/** A node or a group, as a member of a group. */
interface Member {
  name: string;
  alive: boolean | null;
  latency_ms: number | null;
  last_error?: string | null;
  now?: string | null;
}

/** A device, from its lease, its traffic and its UCI section. */
interface Host {
  /** Upper case. Without one, the device can have no policy. */
  mac: string | null;
  name: string | null;
  address: string | null;
  traffic: Device | null;
  section: string | null;
  /** `rules`, `direct`, `block`, or `node:` and a name. */
  policy: string;
}

/** A part of a page that is drawn again as its data changes. */
interface Live {
  element: HTMLElement;
  /** Asks for the data again, and draws it. */
  refresh(): Promise<void>;
}

interface Editor {
  element: HTMLElement;
  input: HTMLTextAreaElement;
  /** Highlights the numbers of these lines, and of no others. */
  mark(lines: number[]): void;
  goTo(line: number): void;
}
