/* The byte-level work of reading a log, done without making a Python object for every token.
 *
 * For each line of a block, this module says either "this is usual, and here is the text to parse" or "look at this
 * yourself". It never refuses anything: the codecs in Python are the reference, and they decide. A line is usual if it
 * is one JSON object in valid UTF-8, within the nesting limit, and written without whitespace, as the harness writes.
 * `_scanner.pyi` describes the results.
 *
 * Every `read_*` function takes the position at which something should begin. It returns the position after it, or NULL
 * if it is unusual. Given NULL it returns NULL, so that calls can be chained. Only lines that end in LF are read, and
 * no `read_*` function passes an LF, so none of them can leave the block. What looks ahead checks the block's end.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef const unsigned char *Position;

typedef struct {
    Position start, end;
} Span;

static inline size_t size_of(Span span) { return (size_t)(span.end - span.start); }

/* Integers stay below this, so that neither they nor their differences pass 2^53, where JavaScript starts to round. */
#define INTEGER_LIMIT INT64_C(1000000000000000)
#define LONGEST_NUMBER 40 /* In bytes. Python's parsers differ on very long ones. */

/* ---- Growing buffers, which need no GIL ---- */

typedef struct {
    char *bytes;
    size_t size, capacity;
    bool failed; /* Memory ran out. */
} Buffer;

static inline void append(Buffer *buffer, const void *bytes, size_t size) {
    if (buffer->size + size >= buffer->capacity) {
        size_t capacity = 2 * (buffer->size + size) + 4096;
        char *larger = capacity > buffer->size + size ? realloc(buffer->bytes, capacity) : NULL;
        if (!larger) {
            buffer->failed = true;
            return;
        }
        buffer->bytes = larger;
        buffer->capacity = capacity;
    }
    memcpy(buffer->bytes + buffer->size, bytes, size);
    buffer->size += size;
}

static void append_integer(Buffer *buffer, int64_t value) {
    char digits[24], *start = digits + sizeof digits;
    int64_t rest = value < 0 ? -value : value;
    do {
        *--start = (char)('0' + rest % 10);
    } while (rest /= 10);
    if (value < 0) *--start = '-';
    append(buffer, start, (size_t)(digits + sizeof digits - start));
}

/* ---- The state of one scan ---- */

/* What is found in one line, or in several packed rows that were joined. */
typedef struct {
    Position line, line_end;
    bool is_usual;
    size_t text_end, gaps_end, tokens_end; /* In the buffers. Each part begins where that of the item before ended. */
    int64_t line_count, token_count, last_time; /* Of packed rows only. */
} Item;

/* Where a value lies in its row, as far as that decides whether it is shortened. */
typedef enum { ELSEWHERE, OLD_ROW, CITATIONS, ANSWER_DATA, STREAM, IN_STREAM } Place;

typedef struct {
    PyObject_HEAD
    PyObject *block;
    Position end; /* Of the block's last whole line. */
    int max_nesting;
    Span notable;    /* The strings, in quotes, that keep a stream from being left out. Without any, none is. */
    Position copied; /* How far the current line has been copied to `texts`. */
    Buffer items, texts, gaps, tokens;
    size_t items_given; /* To Python. */
} Scan;

/* ---- JSON ---- */

static inline bool is_digit(unsigned char byte) { return byte >= '0' && byte <= '9'; }

static inline bool is_hex(unsigned char byte) { return is_digit(byte) || ((byte | 32) >= 'a' && (byte | 32) <= 'f'); }

static inline Position read_exactly(const Scan *scan, Position at, const char *text) {
    size_t size = strlen(text);
    return at && (size_t)(scan->end - at) >= size && memcmp(at, text, size) == 0 ? at + size : NULL;
}

/* The first quote, backslash, control character or byte beyond ASCII. Looks at eight bytes at a time. */
static inline Position skip_plain_text(const Scan *scan, Position at) {
    const uint64_t ones = UINT64_C(0x0101010101010101);
    for (; scan->end - at >= 8; at += 8) {
        uint64_t word = (uint64_t)at[0] | (uint64_t)at[1] << 8 | (uint64_t)at[2] << 16 | (uint64_t)at[3] << 24 |
                        (uint64_t)at[4] << 32 | (uint64_t)at[5] << 40 | (uint64_t)at[6] << 48 | (uint64_t)at[7] << 56;
        /* Subtracting sets the top bit of a byte that was too small. Borrows spoil only the bytes after that one. */
        uint64_t found = word | (word - ones * ' ') | ((word ^ ones * '"') - ones) | ((word ^ ones * '\\') - ones);
        found &= ones * 0x80;
        if (found) {
            uint64_t first = (found & (0 - found)) >> 7; /* 256 to the power of the byte's index. */
            return at + (first * UINT64_C(0x0001020304050607) >> 56);
        }
    }
    while (*at >= ' ' && *at < 0x80 && *at != '"' && *at != '\\') at++;
    return at;
}

/* A character beyond ASCII, by the table of RFC 3629: no overlong form, no surrogate, nothing past U+10FFFF. */
static inline Position read_utf8(Position at) {
    unsigned char lead = at[0];
    if (lead < 0xC2 || lead > 0xF4) return NULL;
    unsigned char least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned char most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    if (at[1] < least || at[1] > most) return NULL;
    if (lead < 0xE0) return at + 2;
    if ((at[2] & 0xC0) != 0x80) return NULL;
    if (lead < 0xF0) return at + 3;
    return (at[3] & 0xC0) == 0x80 ? at + 4 : NULL;
}

/* Text that is copied into an event must be `canonical`: spelled as Python's encoder would spell it. */
static inline Position read_escape(Position at, bool canonical) {
    switch (at[1]) {
    case '"': case '\\': case 'b': case 'f': case 'n': case 'r': case 't':
        return at + 2;
    case '/':
        return canonical ? NULL : at + 2;
    case 'u':
        if (!(is_hex(at[2]) && is_hex(at[3]) && is_hex(at[4]) && is_hex(at[5]))) return NULL;
        if (!canonical) return at + 6;
        /* Only the control characters that have no short escape, in lower case. */
        if (memcmp(at + 2, "000", 3) == 0) return strchr("01234567bef", at[5]) ? at + 6 : NULL;
        return memcmp(at + 2, "001", 3) == 0 && strchr("0123456789abcdef", at[5]) ? at + 6 : NULL;
    default:
        return NULL;
    }
}

static inline Position read_string(const Scan *scan, Position at, bool canonical) {
    if (!at || *at++ != '"') return NULL;
    while (at) {
        at = skip_plain_text(scan, at);
        if (*at == '"') return at + 1;
        at = *at == '\\' ? read_escape(at, canonical) : read_utf8(at);
    }
    return NULL;
}

/* A non-negative integer below INTEGER_LIMIT. */
static inline Position read_count(Position at, int64_t *value) {
    if (!at || !is_digit(*at) || (at[0] == '0' && is_digit(at[1]))) return NULL;
    int64_t sum = 0;
    while (is_digit(*at)) {
        sum = 10 * sum + (*at++ - '0');
        if (sum >= INTEGER_LIMIT) return NULL;
    }
    *value = sum;
    return at;
}

static inline Position read_digits(Position at) {
    if (!at || !is_digit(*at)) return NULL;
    while (is_digit(*at)) at++;
    return at;
}

static inline Position read_number(Position start) {
    Position at = start + (*start == '-');
    at = *at == '0' ? at + 1 : read_digits(at);
    if (at && *at == '.') at = read_digits(at + 1);
    if (at && (*at == 'e' || *at == 'E')) at = read_digits(at + 1 + (at[1] == '+' || at[1] == '-'));
    return at && at - start <= LONGEST_NUMBER ? at : NULL;
}

/* ---- Long arrays of short values, as a stream's tokens and their times are ----
 *
 * Reading them value by value costs a mispredicted branch for each. These two take a stride of bytes at a time, without
 * a branch, and stop before the first stride that has anything else. From there the functions above go on and decide.
 */

#define STRIDE 16

/* From the comma before an array's element, pass elements that are plain integers. Returns the comma after them. */
static Position skip_integers(const Scan *scan, Position comma) {
    Position at = comma;
    for (; scan->end - at >= STRIDE + 2; at += STRIDE) {
        unsigned char wrong = 0, commas = 0;
        for (int i = 0; i < STRIDE; i++) {
            unsigned char is_comma = at[i] == ',', is_other = !is_comma & !is_digit(at[i]);
            unsigned char lacks_digit = !is_digit(at[i + 1]), has_zero_first = (at[i + 1] == '0') & is_digit(at[i + 2]);
            wrong |= is_other | (is_comma & (lacks_digit | has_zero_first));
            commas |= is_comma;
        }
        if (wrong || !commas) break; /* With a comma in each stride, no number is longer than LONGEST_NUMBER. */
    }
    while (at > comma && *--at != ',') continue;
    return at;
}

/* A state machine for strings with commas between them. In a byte's entry in `moves`, each state has six bits that hold
 * the next state, and its value is their offset. So a move is one shift. Whatever is rare leads to STOPPED. */
enum {
    STOPPED = 0,
    IN_STRING = 6,
    AFTER_STRING = 12,
    AFTER_COMMA = 18,
    AFTER_BACKSLASH = 24,
    LACKS_ONE_BYTE = 30, /* Of a character. */
    LACKS_TWO_BYTES = 36,
};
static uint64_t moves[256];

static void add_moves(int from, int first_byte, int last_byte, int to) {
    for (int byte = first_byte; byte <= last_byte; byte++) {
        moves[byte] = (moves[byte] & ~(UINT64_C(63) << from)) | (uint64_t)to << from;
    }
}

static void fill_moves(void) {
    add_moves(AFTER_STRING, ',', ',', AFTER_COMMA);
    add_moves(AFTER_COMMA, '"', '"', IN_STRING);
    add_moves(IN_STRING, ' ', 0x7F, IN_STRING);
    add_moves(IN_STRING, '"', '"', AFTER_STRING);
    add_moves(IN_STRING, '\\', '\\', AFTER_BACKSLASH);
    for (const char *at = "\"\\bfnrt"; *at; at++) add_moves(AFTER_BACKSLASH, *at, *at, IN_STRING);
    add_moves(IN_STRING, 0xC2, 0xDF, LACKS_ONE_BYTE);
    add_moves(IN_STRING, 0xE1, 0xEC, LACKS_TWO_BYTES);
    add_moves(IN_STRING, 0xEE, 0xEF, LACKS_TWO_BYTES);
    add_moves(LACKS_TWO_BYTES, 0x80, 0xBF, LACKS_ONE_BYTE);
    add_moves(LACKS_ONE_BYTE, 0x80, 0xBF, IN_STRING);
}

/* From the comma before an array's element, pass elements that are canonical strings. Returns the comma after them, and
 * adds their number to `count`. */
static inline Position skip_strings(const Scan *scan, Position comma, int64_t *count) {
    uint64_t state = AFTER_COMMA;
    int64_t passed = 0;
    for (Position at = comma + 1; scan->end - at >= STRIDE && (state & 63) != STOPPED; at += STRIDE) {
        for (int i = 0; i < STRIDE; i++) {
            state = moves[at[i]] >> (state & 63);
            bool is_next = (state & 63) == AFTER_COMMA;
            comma = is_next ? at + i : comma;
            passed += is_next;
        }
    }
    *count += passed;
    return comma;
}

/* ---- Rows, and what is left out of them ---- */

/* Leave the bytes from `start` to `end` out of the line's text. The caller appends what stands in for them. */
static void leave_out(Scan *scan, Position start, Position end) {
    append(&scan->texts, scan->copied, (size_t)(start - scan->copied));
    scan->copied = end;
}

/* An old answer cites each of its chunks. Three or more consecutive seqs are replaced by `[[first,last]]`. */
static Position read_consecutive_seqs(Scan *scan, Position start) {
    int64_t first = 0, seq = 0;
    Position at = read_count(start + 1, &first);
    int64_t last = first;
    while (at && *at == ',') {
        at = read_count(at + 1, &seq);
        if (seq != ++last) return NULL;
    }
    if (!at || *at != ']' || last - first < 2) return NULL;
    leave_out(scan, start + 1, at);
    append(&scan->texts, "[", 1);
    append_integer(&scan->texts, first);
    append(&scan->texts, ",", 1);
    append_integer(&scan->texts, last);
    append(&scan->texts, "]", 1);
    return at + 1;
}

/* The place of the member whose name begins at `name`, in an object that lies at `place`. */
static Place place_of_member(const Scan *scan, Place place, Position name) {
    switch (place) {
    case OLD_ROW:
        return read_exactly(scan, name, "\"sourceEventSeqs\"") ? CITATIONS : ELSEWHERE;
    case ANSWER_DATA:
        return read_exactly(scan, name, "\"stream\"") ? STREAM : ELSEWHERE;
    case IN_STREAM:
        return IN_STREAM;
    default:
        return ELSEWHERE;
    }
}

/* The value of a member in a stream. It is unusual if it is notable, or could be one of those in another spelling. */
static Position read_string_in_stream(const Scan *scan, Position start) {
    Span string = {start, read_string(scan, start, true)};
    for (Span rest = scan->notable; string.end && size_of(rest) >= size_of(string); rest.start++) {
        if (*rest.start == '"' && memcmp(rest.start, start, size_of(string)) == 0) return NULL;
    }
    return string.end;
}

static Position read_object(Scan *scan, Position at, Place place, int depth);
static Position read_array(Scan *scan, Position at, Place place, int depth);

/* `depth` is the number of arrays and objects around the value. */
static inline Position read_value(Scan *scan, Position at, Place place, int depth) {
    if (!at) return NULL;
    if (*at == '"') return place == IN_STREAM ? read_string_in_stream(scan, at) : read_string(scan, at, false);
    if (is_digit(*at) || *at == '-') return read_number(at);
    if (*at == '{') return depth < scan->max_nesting ? read_object(scan, at, place, depth + 1) : NULL;
    if (*at == '[') return depth < scan->max_nesting ? read_array(scan, at, place, depth + 1) : NULL;
    return read_exactly(scan, at, *at == 't' ? "true" : *at == 'f' ? "false" : "null");
}

static Position read_object(Scan *scan, Position at, Place place, int depth) {
    if (at[1] == '}') return at + 2;
    do {
        Place inner = place_of_member(scan, place, at + 1);
        Position value = read_exactly(scan, read_string(scan, at + 1, false), ":");
        at = read_value(scan, value, inner, depth);
        if (at && inner == STREAM && *value == '[') leave_out(scan, value + 1, at - 1);
    } while (at && *at == ',');
    return read_exactly(scan, at, "}");
}

static Position read_array(Scan *scan, Position at, Place place, int depth) {
    if (at[1] == ']') return at + 2;
    Position after_range = place == CITATIONS && depth < scan->max_nesting ? read_consecutive_seqs(scan, at) : NULL;
    if (after_range) return after_range;
    Place inner = place == STREAM ? IN_STREAM : ELSEWHERE;
    int64_t skipped = 0;
    do {
        if (*at == ',' && inner == ELSEWHERE) {
            at = at[1] == '"' ? skip_strings(scan, at, &skipped) : skip_integers(scan, at);
        }
        at = read_value(scan, at + 1, inner, depth);
    } while (at && *at == ',');
    return read_exactly(scan, at, "]");
}

static void add_item(Scan *scan, Item item) {
    item.text_end = scan->texts.size;
    item.gaps_end = scan->gaps.size;
    item.tokens_end = scan->tokens.size;
    append(&scan->items, &item, sizeof item);
}

/* A v4 assistant's message, whose stream is left out. The envelope must be exactly this: a second member named "type"
 * would make it another event. */
static Position read_answer(Scan *scan, Position line) {
    int64_t number;
    Position at = read_count(read_exactly(scan, line, "{\"type\":\"assistant/message\",\"seq\":"), &number);
    at = read_count(read_exactly(scan, at, ",\"time\":"), &number);
    at = read_value(scan, read_exactly(scan, at, ",\"data\":"), ANSWER_DATA, 1);
    return read_exactly(scan, at, ",\"surfaceOp\":\"append\"}\n");
}

/* Add the item for one line, whatever it holds, and return the start of the next. */
static Position add_line(Scan *scan, Position line, Place place) {
    size_t text_start = scan->texts.size;
    scan->copied = line;
    Position end = scan->notable.start ? read_answer(scan, line) : NULL;
    if (!end && *line == '{') {
        scan->texts.size = text_start;
        scan->copied = line;
        end = read_exactly(scan, read_value(scan, line, place, 0), "\n");
    }
    Item item = {.line = line, .line_end = end, .is_usual = end != NULL};
    if (!end) {
        scan->texts.size = text_start;
        item.line_end = (Position)memchr(line, '\n', (size_t)(scan->end - line)) + 1;
    } else if (scan->copied != line) {
        leave_out(scan, end, end); /* Copies the rest. */
    }
    add_item(scan, item);
    return item.line_end;
}

/* ---- The packed rows of v0 and v1 ---- */

typedef struct {
    Span line;
    Span type;         /* The line as far as the end of its type. */
    Span block;        /* The members that say which block the tokens belong to: turn, step and index. */
    Span call;         /* The id and name of a tool call. Empty in other rows. */
    Span gaps, tokens; /* What is between the brackets of each array. */
    int64_t seq, count, first_time, last_time;
} Packed;

static inline bool same_text(Span left, Span right) {
    return size_of(left) == size_of(right) && memcmp(left.start, right.start, size_of(left)) == 0;
}

/* The gaps between the times of the tokens. Adds them to the row's `last_time`, and their number to its `count`. */
static Position read_gaps(Position at, Packed *row) {
    if (!at || *at == ']') return at;
    for (;; at++) {
        bool is_negative = *at == '-';
        int64_t gap = 0;
        at = read_count(at + is_negative, &gap);
        row->last_time += is_negative ? -gap : gap;
        row->count++;
        if (!at || (is_negative && gap == 0) || row->last_time < 0 || row->last_time >= INTEGER_LIMIT) return NULL;
        if (*at != ',') return at;
    }
}

/* A tool call's id, which may not be empty, and its name if it has one. */
static Position read_call(const Scan *scan, Position start, Packed *row) {
    Position id = read_exactly(scan, start, ",\"id\":");
    Position at = read_exactly(scan, id, "\"\"") ? NULL : read_string(scan, id, true);
    Position name = read_exactly(scan, at, ",\"name\":");
    row->call = (Span){start, name ? read_string(scan, name, true) : at};
    return row->call.end;
}

/* A packed row with the members that the harness writes, in its order, and one token more than it has gaps. */
static Position read_packed(const Scan *scan, Position line, Packed *row) {
    int64_t number;
    Position at = read_exactly(scan, line, "{\"type\":\"tool-call-chunks\"");
    bool is_call = at != NULL;
    if (!at) at = read_exactly(scan, line, "{\"type\":\"reasoning-chunks\"");
    if (!at) at = read_exactly(scan, line, "{\"type\":\"text-chunks\"");
    if (!at) return NULL;
    *row = (Packed){.line.start = line, .type = {line, at}, .call = {at, at}, .count = 1};

    at = read_count(read_exactly(scan, at, ",\"seq0\":"), &row->seq);
    at = read_count(read_exactly(scan, at, ",\"time0\":"), &row->first_time);
    row->last_time = row->first_time;
    row->block.start = at;
    at = read_count(read_exactly(scan, at, ",\"data\":{\"turn\":"), &number);
    at = read_count(read_exactly(scan, at, ",\"step\":"), &number);
    at = read_count(read_exactly(scan, at, ",\"index\":"), &number);
    row->block.end = at;

    /* The harness has written a call's id and name on either side of the gaps. */
    bool call_is_first = is_call && read_exactly(scan, at, ",\"id\":");
    if (call_is_first) at = read_call(scan, at, row);
    row->gaps.start = read_exactly(scan, at, ",\"dt\":[");
    row->gaps.end = read_gaps(row->gaps.start, row);
    at = read_exactly(scan, row->gaps.end, "]");
    if (is_call && !call_is_first) at = read_call(scan, at, row);

    row->tokens.start = is_call ? read_exactly(scan, at, ",\"args\":[") : read_exactly(scan, at, ",\"texts\":[");
    at = read_string(scan, row->tokens.start, true);
    int64_t count = 1;
    for (; at && *at == ','; count++) at = read_string(scan, skip_strings(scan, at, &count) + 1, true);
    if (count != row->count) return NULL;
    row->tokens.end = at;
    return row->line.end = read_exactly(scan, at, "]}}\n");
}

/* Whether `next` goes on with the block of `last`. The row that holds the seq `cut` always begins a run of its own. */
static bool continues(const Packed *last, const Packed *next, int64_t cut) {
    bool holds_cut = next->seq <= cut && cut < next->seq + next->count;
    return next->seq == last->seq + last->count && !holds_cut && same_text(last->type, next->type) &&
           same_text(last->block, next->block) && same_text(last->call, next->call);
}

/* Add one item for `row` and all the rows that continue it, and return the start of the next line. */
static Position add_run(Scan *scan, Packed row, int64_t cut) {
    Item item = {.is_usual = true};
    append(&scan->texts, row.line.start, (size_t)(row.gaps.start - row.line.start));
    append(&scan->texts, row.gaps.end, (size_t)(row.tokens.start - row.gaps.end));
    append(&scan->texts, row.tokens.end, (size_t)(row.line.end - row.tokens.end));
    append(&scan->gaps, "[", 1);
    append(&scan->tokens, "[", 1);
    for (Packed next;; row = next) {
        append(&scan->gaps, row.gaps.start, size_of(row.gaps));
        append(&scan->tokens, row.tokens.start, size_of(row.tokens));
        item.line_count++;
        item.token_count += row.count;
        if (!read_packed(scan, row.line.end, &next) || !continues(&row, &next, cut)) break;
        /* The time between two rows becomes one more gap. */
        if (item.token_count > 1) append(&scan->gaps, ",", 1);
        append_integer(&scan->gaps, next.first_time - row.last_time);
        if (next.count > 1) append(&scan->gaps, ",", 1);
        append(&scan->tokens, ",", 1);
    }
    append(&scan->gaps, "]", 1);
    append(&scan->tokens, "]", 1);
    item.last_time = row.last_time;
    add_item(scan, item);
    return row.line.end;
}

/* ---- The type `Scan`. Its items become Python objects only as they are asked for, by the thread that asks. ---- */

static void add_items(Scan *scan, Position at, Position block_end, bool join, int64_t cut) {
    scan->end = block_end;
    while (scan->end > at && scan->end[-1] != '\n') scan->end--;
    while (at < scan->end) {
        Packed row;
        if (join && read_packed(scan, at, &row)) {
            at = add_run(scan, row, cut);
        } else {
            at = add_line(scan, at, join ? OLD_ROW : ELSEWHERE);
        }
    }
    if (at < block_end) add_item(scan, (Item){.line = at, .line_end = block_end});
}

static Span span_of(PyObject *bytes) {
    Position start = (Position)PyBytes_AsString(bytes);
    return (Span){start, start + PyBytes_Size(bytes)};
}

static PyObject *scan_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"block", "max_nesting", "abridge_unless", "join", "cut", NULL};
    PyObject *block, *notable = Py_None;
    int max_nesting, join = 0;
    long long cut = -1;
    /* Only `bytes` will do: nothing can change it while the GIL is released. */
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "Si|$OpL", names, &block, &max_nesting, &notable, &join,
                                     &cut))
        return NULL;
    if (notable != Py_None && !PyBytes_AsString(notable)) return NULL;
    Scan *scan = (Scan *)PyType_GenericAlloc(type, 0); /* Filled with zeros. */
    if (!scan) return NULL;
    scan->block = Py_NewRef(block);
    scan->max_nesting = max_nesting;
    if (notable != Py_None) scan->notable = span_of(notable);
    Span lines = span_of(block);

    Py_BEGIN_ALLOW_THREADS
    add_items(scan, lines.start, lines.end, join, cut);
    Py_END_ALLOW_THREADS

    if (scan->items.failed || scan->texts.failed || scan->gaps.failed || scan->tokens.failed) {
        Py_DECREF((PyObject *)scan);
        return PyErr_NoMemory();
    }
    return (PyObject *)scan;
}

static PyObject *bytes_in(const Buffer *buffer, size_t start, size_t end) {
    return PyBytes_FromStringAndSize(buffer->bytes + start, (Py_ssize_t)(end - start));
}

static PyObject *scan_next(Scan *scan) {
    if (scan->items_given == scan->items.size / sizeof(Item)) return NULL;
    static const Item none;
    const Item *item = (const Item *)scan->items.bytes + scan->items_given;
    const Item *before = scan->items_given++ ? item - 1 : &none;
    if (item->line_count) {
        return Py_BuildValue("(yN(NNLLL))", "", bytes_in(&scan->texts, before->text_end, item->text_end),
                             bytes_in(&scan->gaps, before->gaps_end, item->gaps_end),
                             bytes_in(&scan->tokens, before->tokens_end, item->tokens_end), (long long)item->line_count,
                             (long long)item->token_count, (long long)item->last_time);
    }
    PyObject *line = PyBytes_FromStringAndSize((const char *)item->line, item->line_end - item->line);
    if (!line) return NULL;
    PyObject *text = item->text_end > before->text_end ? bytes_in(&scan->texts, before->text_end, item->text_end)
                                                       : Py_NewRef(item->is_usual ? line : Py_None);
    PyObject *tuple = text ? PyTuple_Pack(3, line, text, Py_None) : NULL;
    Py_DECREF(line);
    Py_XDECREF(text);
    return tuple;
}

static void scan_dealloc(Scan *scan) {
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)scan);
    Py_DECREF(scan->block);
    free(scan->items.bytes);
    free(scan->texts.bytes);
    free(scan->gaps.bytes);
    free(scan->tokens.bytes);
    PyObject_Free(scan);
    Py_DECREF(type);
}

static PyType_Slot scan_slots[] = {
    {Py_tp_new, scan_new},
    {Py_tp_iter, PyObject_SelfIter},
    {Py_tp_iternext, scan_next},
    {Py_tp_dealloc, scan_dealloc},
    {0, NULL},
};

static PyType_Spec scan_spec = {"turnlog.format._scanner.Scan", sizeof(Scan), 0, Py_TPFLAGS_DEFAULT, scan_slots};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "turnlog.format._scanner", .m_size = -1};

PyMODINIT_FUNC PyInit__scanner(void) {
    fill_moves();
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&scan_spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Scan", type) < 0) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
