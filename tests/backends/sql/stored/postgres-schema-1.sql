-- The tables of schema 1, as turnlog made them in PostgreSQL. Never edit this file.
CREATE TABLE turnlog_sessions (
	session_key TEXT NOT NULL,
	id TEXT NOT NULL,
	parent_session TEXT,
	seed_length BIGINT,
	notes BYTEA NOT NULL,
	PRIMARY KEY (session_key)
);
CREATE TABLE turnlog_logs (
	log_id BIGINT NOT NULL,
	session_key TEXT NOT NULL,
	state TEXT NOT NULL,
	backup_order BIGINT,
	staged_by TEXT,
	plain_size BIGINT NOT NULL,
	stored_size BIGINT NOT NULL,
	checksum BIGINT NOT NULL,
	modified DOUBLE PRECISION NOT NULL,
	PRIMARY KEY (log_id)
);
CREATE TABLE turnlog_headers (
	log_id BIGINT NOT NULL,
	version BIGINT,
	created_at BIGINT,
	cwd TEXT,
	parent_session TEXT,
	is_seeded INTEGER,
	origin TEXT,
	delegation_depth BIGINT,
	agent_preset TEXT,
	subagent_of_key TEXT,
	line BYTEA NOT NULL,
	PRIMARY KEY (log_id)
);
CREATE TABLE turnlog_blocks (
	log_id BIGINT NOT NULL,
	plain_end BIGINT NOT NULL,
	checksum BIGINT NOT NULL,
	data BYTEA NOT NULL,
	PRIMARY KEY (log_id, plain_end)
);
CREATE TABLE turnlog_tails (
	session_key TEXT NOT NULL,
	name TEXT NOT NULL,
	data BYTEA NOT NULL,
	PRIMARY KEY (session_key, name)
);
CREATE INDEX turnlog_logs_by_session ON turnlog_logs (session_key, state);
CREATE INDEX turnlog_logs_staged ON turnlog_logs (staged_by) WHERE staged_by IS NOT NULL;
CREATE INDEX turnlog_headers_by_parent ON turnlog_headers (subagent_of_key) WHERE subagent_of_key IS NOT NULL;
CREATE TABLE turnlog_schema (version INTEGER NOT NULL);
INSERT INTO turnlog_schema VALUES (1);
