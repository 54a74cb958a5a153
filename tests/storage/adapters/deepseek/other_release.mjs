// Starts our plugin as if in other releases of the harness, and writes how each start ends.
import fs from 'node:fs'

export const name = 'other-release'

export async function apply(ctx, { out, plugin }) {
  const turnlog = await import(plugin)

  function startWith(changes) {
    async function load(specifier) {
      const exports = await ctx.loader.import(specifier)
      return changes[specifier]?.({ ...exports }) ?? exports
    }
    return turnlog.apply({ loader: { import: load } }, {}).then(() => 'started', (error) => error.message)
  }

  fs.writeFileSync(out, JSON.stringify([
    await startWith({ '@deepseek-ai/dsh-session': (exports) => ({ ...exports, SESSION_FORMAT_VERSION: 5 }) }),
    await startWith({ '@deepseek-ai/dsh-session-persistence': ({ SessionHandleClosedError, ...others }) => others }),
  ]))
  process.exit(0)
}
