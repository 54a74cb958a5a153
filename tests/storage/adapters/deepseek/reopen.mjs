// Stores these logs, and writes for each how it is listed, and its events or the error on opening it again.
import fs from 'node:fs'

export const name = 'reopen'
export const inject = ['sessionPersistence']

export async function apply(ctx, { out, logs }) {
  const service = ctx.sessionPersistence

  async function reopen(id, access) {
    const handle = await service.open(id, access)
    const { events } = await handle.read()
    await handle.close()
    return events
  }

  const answers = {}
  for (const { header, events } of logs) {
    const writer = await service.create(header)
    await writer.append(events)
    await writer.close()
    const answer = answers[header.id] = {}
    answer.listed = (await service.list()).find((snapshot) => snapshot.header.id === header.id)?.header
    for (const access of ['read', 'write']) answer[access] = await reopen(header.id, access).catch((error) => error.name)
  }
  fs.writeFileSync(out, JSON.stringify(answers))
  process.exit(0)
}
