// `turnlog connect` puts this file into the harness's home. It loads the plugin from where turnlog is installed, and
// says what to do if that has moved.
import { existsSync } from 'node:fs'
import { pathToFileURL } from 'node:url'

export const name = 'turnlog'

export async function apply(ctx, config) {
  if (!existsSync(config.plugin)) {
    throw new Error(
      `turnlog: its plugin is no longer at ${config.plugin}. Run \`turnlog connect\` from where turnlog is installed now`,
    )
  }
  const plugin = await import(pathToFileURL(config.plugin).href)
  await plugin.apply(ctx, config)
}
