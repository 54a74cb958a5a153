// The plugin's Python process, and this side of the framing that pipe.py describes.
import { spawn } from 'node:child_process'

const LF = 10

/** An error from the child. `kind` is the name of turnlog's error class, and `reason` the message without its subject. */
class StoreError extends Error {
  constructor(kind, message, reason = message) {
    super(`turnlog: ${message}`)
    Object.assign(this, { kind, reason })
  }
}

/** One Python process. Requests may overlap, and their answers come in any order. */
export class Child {
  isAlive = true
  hasAnswered = false
  #process
  #calls = new Map()
  #lastId = 0
  #stderr = ''
  #chunks = [] // What has arrived of the next frame's header line, or of its body.
  #received = 0
  #frame = null

  constructor(python, home) {
    // -P keeps the working directory, which is the user's project, off Python's import path.
    this.#process = spawn(python, ['-P', '-m', 'turnlog.adapters.deepseek', home], { windowsHide: true })
    this.#process.stdout.on('data', (chunk) => this.#receive(chunk))
    this.#process.stderr.on('data', (chunk) => {
      this.#stderr = (this.#stderr + chunk).slice(-2000)
      process.stderr.write(chunk)
    })
    this.#process.stdin.on('error', () => {}) // The process has ended, which is reported below.
    this.ended = new Promise((resolve) => {
      this.#process.on('error', (error) => resolve(`cannot be started (${error.message})`))
      this.#process.on('close', (status, signal) => {
        resolve(signal ? `was ended by ${signal}` : `ended: ${this.#stderr.trim().split('\n').at(-1) || status}`)
      })
    }).then((how) => {
      this.isAlive = false
      for (const call of this.#calls.values()) call.reject(new StoreError('BackendError', `its Python process ${how}`))
    })
  }

  /** Whether it has ended because there is no such Python any more, or none with turnlog in it. */
  get lacksTurnlog() {
    return !this.#process.pid || /No module named '?turnlog/.test(this.#stderr)
  }

  /** Send a request with these JSON lines. `onLines` is given the lines that come back, piece by piece. */
  call(request, lines = [], onLines = null) {
    return new Promise((resolve, reject) => {
      const id = ++this.#lastId
      const body = Buffer.from(lines.map((line) => `${line}\n`).join(''))
      this.#calls.set(id, { resolve, reject, onLines })
      const frame = Buffer.from(`${JSON.stringify({ id, size: body.length, request })}\n`)
      this.#process.stdin.write(Buffer.concat([frame, body]))
    })
  }

  stop() {
    this.#process.stdin.end()
    return this.ended
  }

  #receive(chunk) {
    while (chunk.length) {
      const end = this.#frame ? this.#frame.size - this.#received : chunk.indexOf(LF) + 1 || Infinity
      const piece = chunk.subarray(0, end)
      this.#chunks.push(piece)
      this.#received += piece.length
      if (piece.length < end) return
      chunk = chunk.subarray(end)
      const text = Buffer.concat(this.#chunks.splice(0)).toString()
      this.#received = 0
      if (this.#frame) {
        this.#calls.get(this.#frame.id).onLines(text.slice(0, -1).split('\n'))
        this.#frame = null
      } else if (text.startsWith('{"id":')) { // Anything else was printed while Python started.
        this.#takeHeader(JSON.parse(text))
      }
    }
  }

  #takeHeader(frame) {
    if (frame.size) {
      this.#frame = frame
      return
    }
    const { resolve, reject } = this.#calls.get(frame.id)
    this.#calls.delete(frame.id)
    this.hasAnswered = true
    if (frame.error) reject(new StoreError(frame.error.kind, frame.error.message, frame.error.reason))
    else resolve(frame.result)
  }
}
