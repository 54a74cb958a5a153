// Loaded into the official DeepSeek Harness runtime by __init__.py, which documents the verbs.
// It calls only the runtime's public services and reports what they answer.
import fs from 'node:fs'
import readline from 'node:readline'
import { setTimeout as sleep } from 'node:timers/promises'

export const name = 'turnlog-driver'
export const inject = ['sessionPersistence', 'sessions']

/** Open a stored session the way a resume does, short of writing. */
async function restore(ctx, id) {
  const handle = await ctx.sessionPersistence.open(id, 'read')
  try {
    const { events, eventState } = await handle.read()
    const { header, inheritedEventCount } = handle
    const session = ctx.sessions.prepare(id, {
      seed: [...events], meta: structuredClone(header), inheritedEventCount, eventState,
    })
    return { header, inheritedEventCount, events, session }
  } finally {
    await handle.close()
  }
}

/** maxRSS is carried over from the process that started this one; VmHWM begins afresh. */
function peakMiB() {
  return Number(/VmHWM:\s*(\d+)/.exec(fs.readFileSync('/proc/self/status', 'utf8'))[1]) / 1024
}

/** This plugin starts while others are still loading on the same thread, and that must not count as the work's time. */
async function startUpFinished() {
  for (let busy = true; busy;) {
    const before = performance.eventLoopUtilization()
    await sleep(50)
    busy = performance.eventLoopUtilization(before).utilization > 0.05
  }
}

async function timed(work) {
  await startUpFinished()
  const start = performance.now()
  const result = await work()
  return [{ seconds: (performance.now() - start) / 1000, peak_mib: peakMiB() }, result]
}

/** Store one answer of `read` as a new session, a batch for each tool call and each step. */
async function write(ctx, { header, inheritedEventCount, events }) {
  const handle = await ctx.sessionPersistence.create(header, { inheritedEventCount })
  let start = 0
  for (const [index, { type }] of events.entries()) {
    if (type !== 'tool/call' && type !== 'step/end' && index < events.length - 1) continue
    await handle.append(events.slice(start, index + 1))
    start = index + 1
  }
  await handle.flush()
  await handle.close()
}

// The garbage collector must not close a held session's lock file.
const held = []

const perSession = {
  async read(ctx, id) {
    const { header, inheritedEventCount, events, session } = await restore(ctx, id)
    return { header, inheritedEventCount, events, messages: session.deriveMessages() }
  },
  async fork(ctx, id, { at }) {
    const { events, session } = await restore(ctx, id)
    ctx.sessions.enter(session)
    const seqs = new Set(at.map((seq) => seq < 0 ? events.length + seq : seq).filter((seq) => seq in events))
    const children = [...seqs].map((seq) => ctx.sessions.fork(session, seq, `${id}-forked-at-${seq}`))
    return { children: children.map((child) => ({
      header: child.header, inheritedEventCount: child.inheritedEventCount, events: child.snapshotEvents(),
    })) }
  },
  async hold(ctx, id) {
    held.push(await ctx.sessionPersistence.open(id, 'write'))
  },
  async 'time-restore'(ctx, id) {
    const [cost, { events, session }] = await timed(() => restore(ctx, id))
    return { ...cost, facts: { events: events.length, messages: session.deriveMessages().length } }
  },
  async 'time-append'(ctx, id, { count, text }) {
    const handle = await ctx.sessionPersistence.create({ version: 4, id, createdAt: 0, isSeeded: false })
    const append = (seq) => handle.append([
      { type: 'plugin:bench', seq, time: Date.now(), data: { text }, ignorable: true },
    ])
    // The first append makes the session's folder and file.
    await append(0)
    const [cost] = await timed(async () => {
      for (let seq = 1; seq <= count; seq++) await append(seq)
    })
    await handle.close()
    return { ...cost, seconds: cost.seconds / count }
  },
}

export async function apply(ctx) {
  const job = JSON.parse(fs.readFileSync('job.json', 'utf8'))
  const emit = (row) => fs.appendFileSync(job.out, JSON.stringify(row) + '\n')
  const failure = (error) => ({ ok: false, error: { name: error.name, message: error.message } })
  const list = () => ctx.sessionPersistence.list()
  try {
    if (job.verb === 'list') {
      for (const { header, formatStatus } of await list()) emit({ id: header.id, ok: true, header, formatStatus })
    } else if (job.verb === 'time-list') {
      const [cost, entries] = await timed(list)
      emit({ ok: true, ...cost, facts: { sessions: entries.length } })
    } else if (job.verb === 'write') {
      for await (const line of readline.createInterface({ input: fs.createReadStream(job.answers) })) {
        const answer = JSON.parse(line)
        emit(answer.ok ? { id: answer.id, ...await write(ctx, answer).then(() => ({ ok: true }), failure) } : answer)
      }
    } else {
      const ids = job.ids.length ? job.ids : (await list()).map((entry) => entry.header.id).sort()
      for (const id of ids) {
        emit({ id, ...await perSession[job.verb](ctx, id, job).then((row) => ({ ok: true, ...row }), failure) })
      }
    }
  } catch (error) {
    emit(failure(error))
  }
  process.stdout.write('done\n', () => job.verb === 'hold' || process.exit(0))
}
