// Checks the contract of a session provider on whichever one the harness has mounted.
// It writes each check's name with "ok" or the reason for failing.
import assert from 'node:assert/strict'
import fs from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'

export const name = 'contract'
export const inject = ['sessionPersistence', 'sessions']

const header = (id, more) => ({ version: 4, id, createdAt: 1000, cwd: '/work', isSeeded: false, ...more })
const note = (seq, data = { seq }) => ({ type: 'plugin:note', seq, time: 2000 + seq, data, ignorable: true })
const notes = (first, count) => Array.from({ length: count }, (_, index) => note(first + index))
const event = (type, seq, data) => ({ type, seq, time: 2000 + seq, data })

export async function apply(ctx, { out }) {
  const errors = await ctx.loader.import('@deepseek-ai/dsh-session-persistence')
  const service = ctx.sessionPersistence
  const listed = async (id) => (await service.list()).filter((snapshot) => snapshot.header.id === id)

  async function write(id, ...batches) {
    const handle = await service.create(header(id))
    for (const batch of batches) await handle.append(batch)
    await handle.flush()
    await handle.close()
  }

  async function read(id) {
    const handle = await service.open(id, 'read')
    const { events } = await handle.read()
    await handle.close()
    return events
  }

  /** A session whose events reach the provider as a turn's do, and its write handle. */
  async function live(id) {
    const session = ctx.sessions.create(id, { meta: { cwd: '/work' } })
    return [session, await service.create(session.header)]
  }

  const checks = {
    async 'batches read back in order, under a header with its defaults'(id) {
      await write(id, notes(0, 2), notes(2, 3))
      const handle = await service.open(id, 'read')
      assert.deepEqual({ ...handle.header }, header(id, { delegationDepth: 0 }))
      assert.deepEqual([handle.id, handle.access, handle.inheritedEventCount], [id, 'read', 0])
      const { events, eventState } = await handle.read()
      assert.deepEqual(events, notes(0, 5))
      assert.ok(eventState === 'detached' || (eventState === 'shared-frozen' && Object.isFrozen(events[0].data)))
    },
    async 'a read takes an offset and a length'(id) {
      await write(id, notes(0, 5))
      for (const access of ['read', 'write']) {
        const handle = await service.open(id, access)
        for (let round = 0; round < 2; round++) assert.deepEqual((await handle.read(1, 2)).events, notes(1, 2))
        assert.deepEqual((await handle.read(3)).events, notes(3, 2))
        assert.deepEqual((await handle.read(2, 0)).events, [])
        assert.deepEqual((await handle.read(9)).events, [])
        for (const wrong of [[-1], [0.5], [0, -1]]) await assert.rejects(handle.read(...wrong), TypeError)
        await handle.close()
      }
    },
    async 'a reader sees what is appended after it was opened'(id) {
      await write(id, notes(0, 1))
      const [reader, writer] = [await service.open(id, 'read'), await service.open(id, 'write')]
      await writer.append(notes(1, 1))
      assert.deepEqual((await reader.read()).events, notes(0, 2))
      assert.deepEqual((await writer.read()).events, notes(0, 2))
      await writer.close()
    },
    async 'a gap or a repeat refuses the whole batch, and the handle goes on'(id) {
      const handle = await service.create(header(id))
      await handle.append(notes(0, 1))
      for (const batch of [[note(2)], [note(0)], [note(1), note(3)]]) await assert.rejects(handle.append(batch), /seq/)
      await handle.append(notes(1, 1))
      await handle.close()
      assert.deepEqual(await read(id), notes(0, 2))
    },
    async 'what is not plain JSON is refused, and a batch is copied at the call'(id) {
      const handle = await service.create(header(id))
      await assert.rejects(handle.append([note(0, { value: NaN })]), TypeError)
      const batch = notes(0, 1)
      const appended = handle.append(batch)
      batch[0].data.seq = 'changed'
      await appended
      await handle.close()
      assert.deepEqual(await read(id), notes(0, 1))
    },
    async 'a new session is seen here at once, and never existed if it is closed unwritten'(id) {
      const handle = await service.create(header(id))
      await handle.append([])
      assert.equal((await service.stat(id)).header.id, id)
      assert.equal((await listed(id)).length, 1)
      assert.deepEqual(await read(id), [])
      await handle.close()
      assert.equal(await service.stat(id), undefined)
      assert.deepEqual(await listed(id), [])
      await write(id, notes(0, 1))
    },
    async 'a flush stores an empty session'(id) {
      await write(id)
      assert.deepEqual(await read(id), [])
    },
    async 'of two racing creations one wins, and a stored id stays taken'(id) {
      const outcomes = await Promise.allSettled([service.create(header(id)), service.create(header(id))])
      const [winner, loser] = outcomes.sort((a, b) => a.status.localeCompare(b.status))
      assert.ok(loser.reason instanceof errors.SessionAlreadyExistsError)
      await winner.value.flush()
      await winner.value.close()
      await assert.rejects(service.create(header(id)), errors.SessionAlreadyExistsError)
    },
    async 'there is one writer at a time, and opening adds no event'(id) {
      const open = [event('turn/start', 0, { turn: 1 })]
      await write(id, open)
      const handle = await service.open(id, 'write')
      await assert.rejects(service.open(id, 'write'), errors.SessionAlreadyOwnedError)
      await handle.close()
      await (await service.open(id, 'write'))[Symbol.asyncDispose]()
      assert.deepEqual(await read(id), open)
    },
    async 'a missing session is not found, and leaves no lock'(id) {
      for (const access of ['read', 'write']) {
        await assert.rejects(service.open(id, access), errors.SessionPersistenceNotFoundError)
      }
      await write(id)
    },
    async 'a read handle cannot write, and a closed one does nothing'(id) {
      await write(id)
      const [reader, writer] = [await service.open(id, 'read'), await service.open(id, 'write')]
      await assert.rejects(reader.append(notes(0, 1)), errors.SessionReadOnlyError)
      await assert.rejects(reader.flush(), errors.SessionReadOnlyError)
      for (const handle of [reader, writer, reader, writer]) await handle.close()
      for (const use of [() => reader.read(), () => writer.append(notes(0, 1)), () => writer.flush()]) {
        await assert.rejects(use, errors.SessionHandleClosedError)
      }
    },
    async 'the revision changes with an append and with nothing else'(id) {
      await write(id, notes(0, 1))
      const { revision } = await service.stat(id)
      assert.equal(typeof revision, 'string')
      assert.equal((await listed(id))[0].revision, revision)
      await (await service.open(id, 'write')).close()
      assert.equal((await service.stat(id)).revision, revision)
      const handle = await service.open(id, 'write')
      await handle.append(notes(1, 1))
      assert.notEqual((await service.stat(id)).revision, revision)
      await handle.close()
    },
    async 'a seeded session needs its count, and keeps it'(id) {
      const seeded = header(id, { isSeeded: true, parentSession: 'parent' })
      await assert.rejects(service.create(seeded))
      await assert.rejects(service.create(header(id), { inheritedEventCount: 2 }))
      const handle = await service.create(seeded, { inheritedEventCount: 2 })
      await handle.append([...notes(0, 2), event('session/end-seed', 2, { inherited: true })])
      await handle.close()
      assert.equal((await service.open(id, 'read')).inheritedEventCount, 2)
    },
    async 'an unknown required type is stored, and refused on opening'(id) {
      await write(id, [event('acme/unknown', 0, {})], notes(1, 1))
      for (const access of ['write', 'write', 'read']) {
        await assert.rejects(service.open(id, access), errors.SessionFormatUnsupportedError)
      }
    },
    async 'closers that are valid only with the marker after them are stored'(id) {
      const batches = [
        [event('turn/start', 0, { turn: 1 }), event('compaction/start', 1, { compactionId: 'c', turn: 1 })],
        [event('turn/end', 2, { turn: 1, reason: { kind: 'interrupted' } })],
        [event('session/end-seed', 3, {})],
      ]
      await write(id, ...batches)
      assert.deepEqual(await read(id), batches.flat())
    },
    async 'awkward ids, text and numbers survive'() {
      const id = 'a/b\n"😀\ud83d'
      const events = [note(0, { text: 'a\ud83d\0\u2028\r\n😀', big: 2 ** 60, small: 1e-7 }), note(1, '好'.repeat(1e6))]
      await write(id, events)
      assert.deepEqual(await read(id), events)
      assert.equal((await listed(id)).length, 1)
    },
    async 'live events are stored by a flush of the session, or of the service'(id) {
      const [session, handle] = await live(id)
      session.append('turn/start', { turn: 1 })
      await ctx.sessions.flush(session)
      assert.equal((await read(id)).length, 1)
      session.append('turn/end', { turn: 1, reason: { kind: 'completed' } })
      await service.flush()
      assert.deepEqual(await read(id), [...session.snapshotEvents()])
      await handle.close()
    },
    async 'live events are stored soon without a flush, and at once by closing'(id) {
      const [session, handle] = await live(id)
      session.append('turn/start', { turn: 1 })
      while (!(await read(id)).length) await sleep(20)
      session.append('turn/end', { turn: 1, reason: { kind: 'completed' } })
      await handle.close()
      assert.equal((await read(id)).length, 2)
    },
    async 'a live session without a handle is ignored'(id) {
      const session = ctx.sessions.create(id, { meta: { cwd: '/work' } })
      session.append('turn/start', { turn: 1 })
      await ctx.sessions.flush(session)
      assert.equal(await service.stat(id), undefined)
    },
  }

  const results = { identity: typeof service.identity === 'symbol' ? 'ok' : 'not a symbol' }
  for (const [index, [title, check]] of Object.entries(checks).entries()) {
    results[title] = await check(`s${index}`).then(() => 'ok', (error) => String(error.stack).slice(0, 900))
  }
  fs.writeFileSync(out, JSON.stringify(results))
  process.exit(0)
}
