// Keeps the harness's projection cache true to a store that other machines write to.
//
// The web list takes titles and order from that cache, and the harness matches a record to a log by seq alone. So a
// record counts only if it is stamped with the log's revision. The harness writes records whole, which drops the stamp.
import { setTimeout as sleep } from 'node:timers/promises'
import { wrap } from './web.mjs'

const LIST_WAIT_MS = 5000 // How long a listing waits for records to be rebuilt. The rest follow in the background.

export function keepProjectionsCurrent(root, provider) {
  root.inject(['sessionProjectionCache'], (ctx) => {
    const cache = ctx.sessionProjectionCache
    if (!cache.table?.update) return // Another release keeps its records in another way.
    const isAt = (id, revision) => cache.table.get(id)?.rows.turnlog?.val === revision
    const drop = (id) => cache.table.get(id) && cache.table.delete(id)
    const wanted = new Map() // The revisions of the sessions whose records are to be rebuilt, by id.
    const tried = new Map() // The same for those that have been, so that a log which is refused is read once.
    let rebuilding = null

    async function rebuild(id) {
      const log = await provider.load({ op: 'read', session_id: id, with_attachments: false }).catch(() => null)
      if (provider.writers.has(id) || provider.isStopped) return
      await drop(id)
      if (!log) return
      await cache.coldSnapshot(log.header, log.inheritedEventCount, log.events)
      const stamp = { ver: 1, seq: log.events.length - 1, val: log.revision }
      await cache.table.update(id, (record) => ({ ...record, rows: { ...record.rows, turnlog: stamp } }))
      tried.delete(id)
    }

    async function rebuildWanted() {
      for (const [id, revision] of wanted) {
        tried.set(id, revision)
        await rebuild(id).catch(() => {}) // The session is listed without its title.
        wanted.delete(id)
      }
    }

    wrap(ctx, provider, 'rebuildProjections', async (_, snapshots) => {
      // The web server also lists while it starts, before it has said what a record must hold.
      if (!ctx.get('sessionController')) return
      const listed = new Set(snapshots.map((each) => each.header.id))
      const gone = [...cache.table.keys()].filter((id) => !listed.has(id) && !provider.writers.has(id))
      await Promise.allSettled(gone.map(drop))
      const newestFirst = snapshots.toSorted((a, b) => b.header.createdAt - a.header.createdAt)
      for (const { header: { id }, revision } of newestFirst) {
        if (!provider.writers.has(id) && !isAt(id, revision) && tried.get(id) !== revision) wanted.set(id, revision)
      }
      rebuilding ??= rebuildWanted().finally(() => (rebuilding = null))
      await Promise.race([rebuilding, sleep(LIST_WAIT_MS, null, { ref: false })])
    })
    wrap(ctx, provider, 'open', async (call, id) => {
      const isLoaded = provider.writers.has(id)
      const handle = await call()
      if (!isLoaded && !isAt(id, handle.primed?.revision)) await Promise.allSettled([drop(id)])
      return handle
    })
    // Without the lock, what the harness remembers may have been deleted or redacted since.
    wrap(ctx, cache, 'write', async (call, session) => (provider.unlocked.has(session.id) ? undefined : call()))
  })
}
