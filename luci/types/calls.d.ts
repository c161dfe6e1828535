// The answers of the calls in docs/uci.md, as far as the pages use them.

interface Overview {
  state: 'proxying' | 'last_good' | 'failing' | 'direct' | 'blocked';
  cause: string | null;
  detail: string | null;
  enabled: boolean;
  mode: 'simple' | 'file';
  configured: boolean;
  running: boolean;
  starts_at_boot: boolean;
  version: string;
  node: string | null;
  latency_ms: number | null;
  missing_lists: string[];
  status: Status | null;
}

interface Status {
  uptime_seconds: number;
  sessions: number;
  idle_sessions: number;
  active_streams: number;
  bytes_up: number;
  bytes_down: number;
  bytes_up_per_second: number;
  bytes_down_per_second: number;
  warnings: string[];
}

interface Nodes {
  main: string | null;
  groups: Group[];
  nodes: ProxyNode[];
  providers: Provider[];
}

interface Group {
  name: string;
  type: 'select' | 'url-test' | 'fallback' | 'load-balance';
  members: string[];
  now: string | null;
  selected: string | null;
  alive: boolean;
  latency_ms: number | null;
  hidden: boolean;
}

interface ProxyNode {
  name: string;
  alive: boolean | null;
  latency_ms: number | null;
  last_error: string | null;
}

interface Provider {
  name: string;
  nodes: string[];
  skipped: { reason: string; count: number }[];
  updated: number | null;
  quota: Quota | null;
  last_error: string | null;
}

interface Quota {
  upload: number;
  download: number;
  total: number;
  expire: number | null;
}

interface List {
  name: string;
  type: string;
  source: string;
  missing: boolean;
  entries: number | null;
  updated: number | null;
  updating: boolean;
  last_error: string | null;
  warnings: string[];
}

interface Device {
  name: string | null;
  mac: string | null;
  addresses: string[];
  direct_up: number;
  direct_down: number;
  proxied_up: number;
  proxied_down: number;
}

interface Lease {
  macaddr?: string;
  ipaddr?: string;
  hostname?: string;
}

interface Network {
  name: string;
  device: string | null;
  wan: boolean;
}

interface Failure {
  source: string;
  name: string | null;
  address: string | null;
  port: number;
  exit: string;
  node: string | null;
  error: string;
  seconds_ago: number;
  count: number;
}

interface Explanation {
  name: string | null;
  address: string | null;
  needs_address: boolean;
  rule: string | null;
  exit: string;
  reason: string;
  failures: Failure[];
}

interface Check {
  subject: string;
  ok: boolean;
  warning: boolean;
  detail: string;
  remedy: string | null;
}

interface Job<Result> {
  running: boolean;
  result: Result | null;
  error: string | null;
}

interface Verdict {
  ok: boolean;
  warnings: string[];
  errors: Mistake[];
}

interface Mistake {
  message: string;
  section?: string | null;
  option?: string | null;
  line?: number | null;
  key?: string | null;
}

interface Dashboard {
  port: number | null;
  secret: string | null;
  path: string;
}
