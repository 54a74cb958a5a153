// Makes turnlog the session provider of DeepSeek Harness. start.mjs, which is in the home, loads it.
//
// The storing is done by a Python child process: server.py has its requests, and pipe.py their framing. This side keeps
// only what must outlive that process, which is each open session's position and the events that are not stored yet.
import { setTimeout as sleep } from 'node:timers/promises'
import { Child } from './child.mjs'
import { keepProjectionsCurrent } from './projections.mjs'
import { keepSessionsCurrent } from './web.mjs'

export const name = 'turnlog'

const TESTED_RELEASE = '0.2.1-rc.2'
const FORMAT_VERSION = 4
const CONTRACT_PACKAGE = '@deepseek-ai/dsh-session-persistence'
const CONTRACT_EXPORTS = [
  'SessionAlreadyExistsError', 'SessionAlreadyOwnedError', 'SessionFormatUnsupportedError', 'SessionHandleClosedError',
  'SessionOwnershipLostError', 'SessionPersistenceCorruptionError', 'SessionPersistenceNotFoundError',
  'SessionReadOnlyError', 'assertContiguous', 'materializeAppendBatch', 'materializeCreateHeader',
  'validateStoredEvents',
]
const BATCH_DELAY_MS = 200 // How long a live event waits for others, unless the harness flushes first.
const LOCK_CHECK_MS = 1000 // How often a session makes sure of its lock, and tries a failed write again.
const IDLE_MS = 1000 // How long an idle session keeps its lock.
const RETRY_MS = 1000 * (Number(process.env.TURNLOG_RETRY_SECONDS) || 20) // How long a caller waits out an outage.

// The harness's logger reaches no output under its SDK.
const warn = (text) => process.stderr.write(`turnlog: ${text}\n`)

export async function apply(ctx, config) {
  const { contract, release } = await loadContract(ctx)
  const { dshHomePath } = await ctx.loader.import('@deepseek-ai/dsh-home-paths')
  const provider = new Provider(ctx, contract, release === TESTED_RELEASE, config.python, dshHomePath())
  await provider.start()
  keepSessionsCurrent(ctx, provider)
  keepProjectionsCurrent(ctx, provider)

  let services
  // What is yielded is undone last to first. The service must go first, so that agents can still log how they end.
  ctx.effect(function* () {
    yield () => provider.stop()
    yield ctx.on('session/event', (session, event) => provider.writers.get(session.id)?.enqueue(event))
    yield ctx.on('session/flush', (session) => provider.writers.get(session.id)?.flushUnlessClosing())
    yield ctx.on('session/disposed', (session) => void provider.writers.get(session.id)?.close().catch(() => {}))
    services = ctx.plugin({
      name: 'turnlog-services',
      apply(inner) {
        inner.provide('sessionPersistence', provider)
        // The patch file makes the agent loop and the SDK wait for this one, so the harness cannot start without us.
        inner.provide('turnlog', {})
      },
    })
    yield services.dispose
  })
  await services
}

/** The runtime's release, and its own errors and checks. Throws if its contract is not the one implemented here. */
async function loadContract(ctx) {
  const load = (specifier) => ctx.loader.import(specifier).catch(() => ({}))
  const contract = await load(CONTRACT_PACKAGE)
  const { SESSION_FORMAT_VERSION: version } = await load('@deepseek-ai/dsh-session')
  const missing = CONTRACT_EXPORTS.filter((each) => !(each in contract))
  const release = (await load(`${CONTRACT_PACKAGE}/package.json`)).default?.version ?? '(unknown release)'
  if (version === FORMAT_VERSION && !missing.length) return { contract, release }
  const difference = version === FORMAT_VERSION ? `lacks ${missing.join(', ')}` : `writes format v${version}`
  throw new Error(
    `turnlog cannot keep the sessions of DeepSeek Harness ${release}, which ${difference}. `
    + `It was tested with ${TESTED_RELEASE}. Upgrade turnlog, or run \`turnlog disconnect\``,
  )
}

/** The `sessionPersistence` service. */
class Provider {
  identity = Symbol('turnlog')
  writers = new Map() // The write handles, by session id.
  unlocked = new Set() // The sessions whose latest write handle, open or closed, has given up or lost its lock.
  child = null
  isStopped = false

  constructor(ctx, contract, hasOurRules, python, home) {
    Object.assign(this, { contract, hasOurRules, python, home })
    this.isIdle = (id) => isIdle(ctx, id)
  }

  async start() {
    try {
      await this.call({ op: 'ping' })
    } catch (error) {
      this.isStopped = true
      await this.child.stop()
      const advice = this.child.lacksTurnlog
        ? 'Run `turnlog connect` from where turnlog is installed now'
        : 'Mend that, or run `turnlog disconnect`'
      throw new Error(`${error.message}. ${advice}`)
    }
    this.timer = setInterval(() => this.checkLocks(), LOCK_CHECK_MS).unref()
  }

  async stop() {
    clearInterval(this.timer)
    await Promise.allSettled([...this.writers.values()].map((writer) => writer.close()))
    this.isStopped = true
    await this.child.stop()
  }

  async create(given, { inheritedEventCount } = {}) {
    const header = this.contract.materializeCreateHeader(given)
    const count = inheritedEventCount ?? (header.isSeeded ? NaN : 0)
    if (!isCount(count) || (count && !header.isSeeded)) {
      throw new TypeError('inheritedEventCount must be given for a seeded session, and must be 0 for any other')
    }
    const taken = () => new this.contract.SessionAlreadyExistsError(header.id)
    return this.addWriter(header.id, taken, async (writer) => {
      await this.retrying(header.id, () => this.call({ op: 'create', header }))
      Object.assign(writer, { header, inheritedEventCount: count })
    })
  }

  async open(id, access) {
    if (access === 'write') {
      return this.addWriter(id, (error) => error ?? new this.contract.SessionAlreadyOwnedError(id), async (writer) => {
        const log = await this.load({ op: 'open', session_id: id })
        writer.prime(log)
        Object.assign(writer, { isStored: true, nextSeq: log.events.length, lastLine: log.lastLine })
      })
    }
    const handle = new Handle(this, id, 'read')
    const writer = this.unstored(id)
    if (writer) return Object.assign(handle, { header: writer.header, inheritedEventCount: writer.inheritedEventCount })
    handle.prime(await this.load({ op: 'read', session_id: id }))
    return handle
  }

  async stat(id) {
    const unstored = this.unstored(id)?.snapshot()
    return unstored ?? await this.retrying(id, () => this.call({ op: 'stat', session_id: id })) ?? undefined
  }

  async list() {
    const unstored = [...this.writers.keys()].flatMap((id) => this.unstored(id)?.snapshot() ?? [])
    const stored = await this.retrying(null, () => this.call({ op: 'list' }))
    await this.unloadOutdated(stored)
    await this.rebuildProjections(stored)
    return [...new Map([...unstored, ...stored].map((snapshot) => [snapshot.header.id, snapshot])).values()]
  }

  // web.mjs and projections.mjs fill these in, if the profile has the services that they need.
  unloadOutdated() {}
  rebuildProjections() {}

  async flush() {
    const outcomes = await Promise.allSettled([...this.writers.values()].map((writer) => writer.flushUnlessClosing()))
    const errors = outcomes.filter((outcome) => outcome.status === 'rejected').map((outcome) => outcome.reason)
    if (errors.length) throw new AggregateError(errors, `turnlog: ${errors.length} sessions could not be stored`)
  }

  /** The writer of a session that this process has created but not stored yet. */
  unstored(id) {
    const writer = this.writers.get(id)
    return writer?.header && !writer.isStored ? writer : undefined
  }

  /** Reserve the id before anything is awaited, so that of two racing calls one wins. */
  async addWriter(id, taken, lock) {
    if (this.writers.has(id)) throw taken()
    const writer = new WriteHandle(this, id)
    this.writers.set(id, writer)
    try {
      await lock(writer)
      this.unlocked.delete(id)
      return writer
    } catch (error) {
      await writer.release()
      throw error instanceof this.contract.SessionAlreadyOwnedError ? taken(error) : error
    }
  }

  /** The answer to a request that reads a log, with its `events`. They are parsed while the child reads on. */
  async load(request) {
    const log = await this.retrying(request.session_id, async () => {
      const events = []
      let lastLine = null
      const answer = await this.call({ ...request, has_our_rules: this.hasOurRules }, [], (lines) => {
        for (const line of lines) events.push(parseEvent(line))
        lastLine = lines.at(-1)
      })
      return answer && { ...answer, events, lastLine }
    }, { outages: ['BackendError', 'WriteConflictError'] }) // The second means that the log was replaced meanwhile.
    if (log) this.contract.validateStoredEvents(log.header, log.events)
    return log
  }

  /** Make a request of the child, after starting a new one if the last has ended. */
  async call(request, lines, onLines) {
    if (this.isStopped) throw new Error('turnlog: the harness is shutting down')
    if (!this.child?.isAlive) {
      const child = this.child = new Child(this.python, this.home)
      // Its locks go with it, so take them again at once. One that could not even start is left to the timer.
      child.ended.then(() => child.hasAnswered && sleep(50).then(() => this.checkLocks()))
    }
    return this.child.call(request, lines, onLines)
  }

  checkLocks() {
    if (this.isStopped) return
    // While there is a child, `turnlog disconnect` can tell that the harness is running.
    if (!this.child.isAlive) this.call({ op: 'ping' }).catch(() => {})
    for (const writer of this.writers.values()) writer.checkLock()
  }

  /** Repeat `attempt` while the store is away, at least once. The last error becomes one that the harness knows. */
  async retrying(id, attempt, { patience = RETRY_MS, outages = ['BackendError'] } = {}) {
    const deadline = performance.now() + patience
    for (let pause = 0; ; pause = Math.min(2 * pause + 50, 1000)) {
      try {
        return await attempt()
      } catch (error) {
        if (!outages.includes(error.kind) || (pause && performance.now() > deadline)) throw this.translate(error, id)
      }
      await sleep(pause)
    }
  }

  translate(error, id) {
    const { contract } = this
    const explained = (known) => Object.assign(known, { message: `${known.message}: ${error.reason}` })
    switch (error.kind) {
      case 'SessionNotFoundError': return new contract.SessionPersistenceNotFoundError(id)
      case 'SessionExistsError': return new contract.SessionAlreadyExistsError(id)
      case 'SessionLockedError': return explained(new contract.SessionAlreadyOwnedError(id))
      case 'WriteConflictError': return explained(new contract.SessionOwnershipLostError(id))
      case 'CorruptLogError': return new contract.SessionPersistenceCorruptionError(error.message, { cause: error })
      case 'UnsupportedFormatError': return new contract.SessionFormatUnsupportedError(error.message)
      default: return error
    }
  }
}

/** A handle for reading. */
class Handle {
  header = null // Until the session has been opened.
  inheritedEventCount = 0
  closing = null
  primed = null // The log as opening read it. The first `read` takes it.

  constructor(provider, id, access) {
    Object.assign(this, { provider, id, access })
  }

  prime(log) {
    Object.assign(this, { header: log.header, inheritedEventCount: log.inheritedEventCount, primed: log })
  }

  async read(offset = 0, length = undefined) {
    this.requireOpen('read')
    if (!isCount(offset) || !(length === undefined || isCount(length))) {
      throw new TypeError('the offset and the length of a read must be non-negative safe integers')
    }
    const { provider, primed } = this
    this.primed = null
    if (provider.unstored(this.id)) return { events: [], eventState: 'detached' }
    const request = { op: 'read', session_id: this.id, start: offset, length, unless_revision: primed?.revision }
    const log = await provider.load(request)
    return { events: log?.events ?? primed.events.slice(offset, offset + (length ?? Infinity)), eventState: 'detached' }
  }

  async append() {
    this.requireWritable('append')
  }

  async flush() {
    this.requireWritable('flush')
  }

  close() {
    this.primed = null
    return this.closing ??= Promise.resolve()
  }

  [Symbol.asyncDispose]() {
    return this.close()
  }

  requireOpen(operation) {
    if (this.closing) throw new this.provider.contract.SessionHandleClosedError(this.id, operation)
  }

  requireWritable(operation) {
    this.requireOpen(operation)
    if (this.access !== 'write') throw new this.provider.contract.SessionReadOnlyError(this.id, operation)
  }
}

/**
 * A handle for writing. Its writes run one after another, and an event stays here until the child has stored it.
 * While its agent is idle it gives up the lock, so that another harness can continue the session.
 */
class WriteHandle extends Handle {
  isStored = false
  nextSeq = 0 // How many events are known to be stored.
  lastLine = null // The last of them, by which a new child recognises the log.
  unsent = [] // Live events, as JSON lines.
  isInDoubt = false // A write has failed, so the lock may be lost and the batch may be stored or not.
  lost = null // The error, once someone else has changed or deleted the log. Nothing can be stored after that.
  idleAt = null // While the lock is given up, the revision that the log had then.
  usedAt = performance.now()
  hasWarned = false
  queue = Promise.resolve()
  queued = 0
  timer = null

  constructor(provider, id) {
    super(provider, id, 'write')
  }

  snapshot() {
    return { header: this.header, revision: `unstored:${this.header.createdAt}` }
  }

  enqueue(event) {
    this.usedAt = performance.now()
    this.unsent.push(JSON.stringify(event))
    this.timer ??= setTimeout(() => this.storeInBackground(), BATCH_DELAY_MS)
  }

  async append(events) {
    this.requireWritable('append')
    const { contract } = this.provider
    const batch = contract.materializeAppendBatch(events)
    await this.inOrder(async () => {
      if (!batch.length) return
      // Live events that are still waiting go first if they are earlier.
      if (this.unsent.length && batch[0].seq !== this.nextSeq) await this.store()
      contract.assertContiguous(this.id, batch, this.nextSeq)
      await this.storeLines(batch.map((event) => JSON.stringify(event)))
    })
  }

  async flush() {
    this.requireWritable('flush')
    await this.inOrder(() => (this.unsent.length || !this.isStored) && this.store({ create: true }))
  }

  async flushUnlessClosing() {
    await (this.closing?.catch(() => {}) ?? (this.header && this.flush()))
  }

  checkLock() {
    if (!this.header || this.queued || this.closing || (this.idleAt && !this.unsent.length)) return
    this.inOrder(() => this.unlockIfIdle()).then(() => this.storeInBackground())
  }

  async unlockIfIdle() {
    const { provider, id } = this
    if (!this.isStored || this.isInDoubt || this.lost || this.idleAt || !await provider.isIdle(id)) return
    if (this.unsent.length || performance.now() - this.usedAt < IDLE_MS) return
    try {
      this.idleAt = await provider.call({ op: 'unlock', session_id: id })
      provider.unlocked.add(id)
    } catch {
      this.isInDoubt = true
    }
  }

  /** Take the lock again, if it was given up. False if another writer has it or has changed the log. */
  async tryLock() {
    this.usedAt = performance.now()
    try {
      await this.inOrder(() => this.provider.retrying(this.id, () => this.lockAgain(), { patience: 0 }))
      return !this.lost
    } catch (error) {
      return error.kind === 'BackendError' // While the store is away, nothing is known of other writers.
    }
  }

  /** False if another writer has changed or deleted the log. */
  async isCurrent() {
    const { idleAt } = this
    if (!idleAt || this.lost) return !this.lost
    return (await this.provider.stat(this.id))?.revision === idleAt || this.idleAt !== idleAt
  }

  async lockAgain() {
    if (!this.idleAt) return
    await this.provider.call({ op: 'lock_again', session_id: this.id, revision: this.idleAt })
    this.idleAt = null
    this.provider.unlocked.delete(this.id)
  }

  close() {
    return this.closing ??= this.inOrder(async () => {
      try {
        while (this.unsent.length) await this.store()
      } catch (error) {
        warn(`the last ${this.unsent.length} events of session ${JSON.stringify(this.id)} are lost: ${error.message}`)
        throw error
      } finally {
        await this.release()
      }
    })
  }

  async release() {
    const { provider } = this
    clearTimeout(this.timer)
    this.primed = null
    // A child that has ended holds no lock.
    if (provider.child.isAlive) await provider.call({ op: 'close', session_id: this.id }).catch(() => {})
    provider.writers.delete(this.id)
  }

  /** A failure here is not lost: the events stay, and the next flush fails in its turn. */
  storeInBackground() {
    if (this.closing) return
    this.inOrder(() => this.store({ patience: 0 })).catch((error) => {
      if (!this.hasWarned) warn(`session ${JSON.stringify(this.id)} cannot be stored: ${error.message}`)
      this.hasWarned = true
    })
  }

  inOrder(work) {
    this.queued++
    const done = this.queue.then(work).finally(() => this.queued--)
    this.queue = done.catch(() => {})
    return done
  }

  /** Store the live events that are waiting. */
  async store(options) {
    clearTimeout(this.timer)
    this.timer = null
    const lines = [...this.unsent]
    await this.storeLines(lines, options)
    this.unsent.splice(0, lines.length)
  }

  /** With no lines and without `create`, it only makes sure of the lock. */
  async storeLines(lines, { create = false, patience } = {}) {
    create ||= lines.length > 0
    // After a server's restart, the lock may still be held by our own dead connection.
    const outages = ['BackendError', 'SessionLockedError']
    const { provider } = this
    if (this.lost) throw this.lost
    if (this.idleAt && !create) return
    try {
      await provider.retrying(this.id, () => this.send(lines, create), { patience, outages })
    } catch (error) {
      if (['SessionOwnershipLostError', 'SessionPersistenceNotFoundError'].includes(error.name)) {
        this.lost = error
        provider.unlocked.add(this.id)
      }
      throw error
    }
    this.nextSeq += lines.length
    this.lastLine = lines.at(-1) ?? this.lastLine
    this.isStored ||= create
    this.hasWarned = false
  }

  async send(lines, create) {
    await this.lockAgain()
    const { provider, header, isInDoubt } = this
    this.isInDoubt = true
    if (isInDoubt) {
      const known = this.lastLine === null ? [] : [this.lastLine]
      const request = { op: 'recover', header, is_stored: this.isStored, at: this.nextSeq - known.length, create }
      await provider.call(request, [...known, ...lines])
    } else {
      await provider.call({ op: create ? 'append' : 'check_lock', session_id: this.id }, lines)
    }
    this.isInDoubt = false
  }
}

/** Whether the session's agent has nothing to do: no turn, subagent or background job. A reminder can wait. */
async function isIdle(ctx, id) {
  if (ctx.get('agents')?.get(id)?.status !== 'idle') return false
  try {
    const activities = await ctx.waterfall('workspace/session-activity', { sessionId: id }, async () => [])
    return activities.every((activity) => activity.kind === 'schedule')
  } catch {
    return false // Keeping the lock loses nothing.
  }
}

function isCount(value) {
  return Number.isSafeInteger(value) && value >= 0
}

/** A log may cite a run of seqs as `[first, last]`. The harness wants every one. */
function parseEvent(line) {
  const event = JSON.parse(line)
  const run = ([first, last]) => Array.from({ length: last - first + 1 }, (_, index) => first + index)
  const expand = (cited) => Array.isArray(cited) && cited.length === 2 && cited.every(isCount) ? run(cited) : [cited]
  if (Array.isArray(event.sourceEventSeqs)) event.sourceEventSeqs = event.sourceEventSeqs.flatMap(expand)
  return event
}
