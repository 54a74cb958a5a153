// Appends to one session for as long as another is being read, and writes how many appends were done in that time.
import fs from 'node:fs'

export const name = 'long-read'
export const inject = ['sessionPersistence']

export async function apply(ctx, { out, id }) {
  const writer = await ctx.sessionPersistence.create({ version: 4, id: 'other', createdAt: 0, isSeeded: false })
  await writer.flush()
  let reader = null
  ctx.sessionPersistence.open(id, 'read').then((handle) => reader = handle)
  let appends = 0
  while (!reader) await writer.append([{ type: 'plugin:note', seq: appends++, time: 0, data: {}, ignorable: true }])
  fs.writeFileSync(out, JSON.stringify({ appends, read: (await reader.read()).events.length }))
  process.exit(0)
}
