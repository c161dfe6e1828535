'use strict';
'require baseclass';
'require request';
'require rpc';

// Every call that the pages make. docs/uci.md describes them.

const UPLOAD = '/var/run/anytls-gateway.upload';
const JOB_POLL_MS = 700;
const TRIES = 3;

/**
 * When calls overlap, rpcd can close the wrong one's pipe. That call has run, but its answer is
 * empty (code 5) or cut short (code 2).
 * @param {unknown} error
 * @returns {boolean}
 */
function isLostAnswer(error) {
  return error instanceof Error && /ubus code [25]:/.test(error.message);
}

/**
 * @template Answer
 * @param {() => Promise<Answer>} ask Must be safe to repeat.
 * @returns {Promise<Answer>}
 */
async function untilAnswered(ask) {
  for (let tries = 1; ; tries++) {
    try {
      return await ask();
    } catch (error) {
      if (tries === TRIES || !isLostAnswer(error)) throw error;
    }
  }
}

/**
 * A call whose `error` answer becomes an exception.
 * @param {string} method
 * @param {...string} params
 * @returns {(...values: unknown[]) => Promise<any>}
 */
function callOnce(method, ...params) {
  const send = rpc.declare({ object: 'anytls-gateway', method, params, reject: true });
  return async (...values) => {
    const answer = await send(...values);
    if (answer.error) throw new Error(answer.error);
    return answer;
  };
}

/**
 * A call that is safe to repeat.
 * @param {string} method
 * @param {...string} params
 * @returns {(...values: unknown[]) => Promise<any>}
 */
function call(method, ...params) {
  const send = callOnce(method, ...params);
  return (...values) => untilAnswered(() => send(...values));
}

/** @type {(name: string) => Promise<Job<any>>} */
const job = call('job', 'name');

/**
 * Waits for the end of a job.
 * @param {string} name
 * @returns {Promise<any>}
 */
async function finish(name) {
  for (;;) {
    const { running, result } = await job(name);
    if (!running) return result;
    await new Promise((resolve) => setTimeout(resolve, JOB_POLL_MS));
  }
}

/**
 * A call that starts the job of its name, and answers with the job's result.
 * @param {string} method
 * @param {...string} params
 * @returns {(...values: unknown[]) => Promise<any>}
 */
function slowCall(method, ...params) {
  const start = callOnce(method, ...params);
  return async (...values) => {
    await start(...values).catch((error) => {
      if (!isLostAnswer(error)) throw error;
    });
    return finish(method);
  };
}

/**
 * A call about a config file, which is uploaded first because a call holds only 64 KiB.
 * @param {string} method
 * @returns {(text: string) => Promise<Verdict>}
 */
function fileCall(method) {
  const send = callOnce(method);
  return (text) => untilAnswered(async () => {
    const body = new FormData();
    body.append('sessionid', L.env.sessionid);
    body.append('filename', UPLOAD);
    body.append('filemode', '0600');
    body.append('filedata', new Blob([text || '\n'])); // An empty upload is refused.
    const reply = await request.post(`${L.env.cgi_base}/cgi-upload`, body);
    const failure = reply.ok ? reply.json().message : reply.statusText;
    if (failure) throw new Error(_('The upload failed: %s').format(failure));
    return send();
  });
}

return baseclass.extend({
  /** @type {() => Promise<Overview>} */
  overview: call('overview'),
  /** @type {() => Promise<Nodes>} */
  nodes: call('nodes'),
  /** @type {() => Promise<{lists: List[]}>} */
  lists: call('lists'),
  /** @type {() => Promise<{devices: Device[]}>} */
  devices: call('devices'),
  /** @type {() => Promise<{networks: Network[]}>} */
  networks: call('networks'),
  /** @type {(host: string, from?: string) => Promise<Explanation>} */
  explain: call('explain', 'host', 'from'),
  /** @type {() => Promise<{failures: Failure[]}>} */
  failures: call('failures'),
  /** @type {() => Promise<{lines: string[]}>} */
  log: call('log'),
  /** @type {() => Promise<{checks: Check[]}>} */
  doctor: slowCall('doctor'),
  /** @type {() => Promise<{dhcp_leases?: Lease[]}>} */
  leases: rpc.declare({ object: 'luci-rpc', method: 'getDHCPLeases', reject: true }),
  finish,

  /** @type {(sections: Section[]) => Promise<Verdict>} */
  checkSettings: call('check_settings', 'sections'),
  /** @type {(config: string) => Promise<unknown>} */
  commit: rpc.declare({ object: 'uci', method: 'commit', params: ['config'], reject: true }),
  /** @type {() => Promise<{text: string}>} */
  readFile: call('read_file'),
  checkFile: fileCall('check_file'),
  writeFile: fileCall('write_file'),
  /** @type {(group: string, member?: string) => Promise<unknown>} */
  select: call('select', 'group', 'member'),
  /** @type {(name?: string) => Promise<unknown>} */
  test: slowCall('test', 'name'),
  /** @type {(name?: string) => Promise<{lists: List[]}>} */
  update: slowCall('update', 'name'),
  /** @type {() => Promise<unknown>} */
  restart: slowCall('restart'),
  /** @type {() => Promise<Dashboard>} */
  dashboard: call('dashboard'),
});
