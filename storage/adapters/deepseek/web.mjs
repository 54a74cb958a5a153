// Lets the harness's web server go on with a session that was continued, changed or deleted while it was idle here.
//
// The server keeps every session that it has opened in memory, and has no hook before it uses one. So a few of its
// methods are wrapped. A session that is out of date is unloaded, and the server then opens it again by itself.

/** Until `ctx` is disposed, have `around(call, ...arguments)` answer in place of a method. */
export function wrap(ctx, object, method, around) {
  const original = object?.[method]
  if (typeof original !== 'function') return // In another release. A turn of an outdated session then fails.
  ctx.effect(() => {
    object[method] = function (...given) {
      return around(() => original.apply(this, given), ...given)
    }
    return () => void (object[method] = original)
  })
}

export function keepSessionsCurrent(root, provider) {
  root.inject(['agents', 'sessionController', 'sessionQuery'], (ctx) => {
    const handles = new Map() // By session id. Only its handle can unload an agent.
    for (const method of ['create', 'resume']) {
      wrap(ctx, ctx.agents, method, async (call) => {
        const handle = await call()
        // A subagent belongs to the service that started it.
        if (handle.agent.session.header.origin !== 'subagent') handles.set(handle.agent.id, handle)
        return handle
      })
    }
    ctx.on('session/disposed', (session) => void handles.delete(session.id))

    async function unloadUnless(id, isUsable) {
      const writer = provider.writers.get(id)
      if (!writer) return
      if (!writer.closing && !await isUsable(writer) && handles.get(id)?.agent.status === 'idle') {
        await handles.get(id).dispose()
      }
      await writer.closing?.catch(() => {})
    }
    const refresh = (id) => unloadUnless(id, (writer) => writer.isCurrent())

    wrap(ctx, ctx.sessionController.agents, 'resolve', async (call, id) => {
      await unloadUnless(id, (writer) => writer.tryLock())
      return call()
    })
    wrap(ctx, ctx.sessionQuery, 'observeSession', async (call, id) => {
      await refresh(id)
      return call()
    })
    wrap(ctx, provider, 'unloadOutdated', (_, snapshots) => {
      const revisions = new Map(snapshots.map((each) => [each.header.id, each.revision]))
      const idle = [...provider.writers.values()].filter((each) => each.idleAt)
      return Promise.all(idle.filter((each) => each.idleAt !== revisions.get(each.id)).map((each) => refresh(each.id)))
    })
    // The browser is told that a prompt is accepted only once it is stored.
    wrap(ctx, ctx.sessionController, 'prompt', async (call, request) => {
      const answer = await call()
      await provider.writers.get(request.sessionId)?.flushUnlessClosing()
      return answer
    })
  })
}
