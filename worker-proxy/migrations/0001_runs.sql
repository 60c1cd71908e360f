-- Runs unchanged on SQLite and PostgreSQL. Times are milliseconds since 1970; structured values are JSON text.

-- Every version that was ever published, so that it cannot change and its runs can outlive its file.
CREATE TABLE releases (
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    version TEXT NOT NULL,
    hash TEXT NOT NULL UNIQUE,
    body TEXT NOT NULL,
    published_at BIGINT NOT NULL,
    PRIMARY KEY (tenant, name, version)
);

-- One row: the last good set of releases, which serves while their folder has a bad file.
CREATE TABLE last_good_releases (
    id BIGINT PRIMARY KEY,
    hashes TEXT NOT NULL
);

-- The live gateways. A run whose owner is not here is up for adoption.
CREATE TABLE gateways (
    id TEXT PRIMARY KEY,
    beat BIGINT NOT NULL
);

-- Admission locks its tenant's row, which makes the limits exact across replicas.
CREATE TABLE tenants (
    name TEXT PRIMARY KEY,
    runs_spent_until BIGINT NOT NULL DEFAULT 0, -- in microseconds, as is the next
    webhooks_spent_until BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    agent TEXT NOT NULL,
    caller TEXT NOT NULL,
    context_id TEXT NOT NULL,
    message_id TEXT NOT NULL,
    message_hash TEXT NOT NULL,
    release_hash TEXT NOT NULL REFERENCES releases (hash),
    origin TEXT NOT NULL,
    state TEXT NOT NULL,
    status TEXT NOT NULL,
    progress TEXT NOT NULL,
    last_seq BIGINT NOT NULL,
    owner TEXT, -- NULL once the run has ended
    epoch BIGINT NOT NULL,
    broker_token_hash TEXT,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    UNIQUE (caller, agent, message_id)
);
-- A caller's lists, across agents and on one.
CREATE INDEX runs_of_caller ON runs (caller, updated_at, id);
CREATE INDEX runs_of_caller_in_state ON runs (caller, state, updated_at, id);
CREATE INDEX runs_of_agent ON runs (caller, agent, updated_at, id);
CREATE INDEX runs_of_agent_in_state ON runs (caller, agent, state, updated_at, id);
CREATE INDEX runs_of_context ON runs (caller, agent, context_id, updated_at, id);
CREATE INDEX runs_in_state ON runs (tenant, state, updated_at, id);
CREATE INDEX runs_active ON runs (tenant, owner) WHERE owner IS NOT NULL;
CREATE INDEX runs_by_age ON runs (updated_at, id);

-- How many of the stored runs have ended. It changes in the transactions that end and delete them.
CREATE TABLE tallies (
    caller TEXT NOT NULL,
    agent TEXT NOT NULL,
    state TEXT NOT NULL,
    runs BIGINT NOT NULL,
    PRIMARY KEY (caller, agent, state)
);

-- A run's log. Rows are only ever added.
CREATE TABLE entries (
    run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
    seq BIGINT NOT NULL,
    kind TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (run_id, seq)
);

-- What callers ask of a run's owner. The key lets the first reply to a request win.
CREATE TABLE commands (
    run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
    request_id TEXT NOT NULL, -- empty for a cancellation
    message_hash TEXT NOT NULL,
    approved_call TEXT NOT NULL,
    body TEXT NOT NULL,
    outcome TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (run_id, request_id)
);

CREATE TABLE receipts (
    run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
    call_id TEXT NOT NULL,
    call_key TEXT NOT NULL,
    unknown_message TEXT, -- the message's hash, until the outcome is known
    awaits_input BIGINT NOT NULL DEFAULT 0, -- 1 while the outcome is `inputRequired`
    task_key TEXT, -- a hash of the connection and the remote task
    body TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    PRIMARY KEY (run_id, call_id)
);

-- A webhook is its own outbox: it is owed the status entries after `sent_seq`, up to `owed_seq`.
CREATE TABLE webhooks (
    run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
    id TEXT NOT NULL,
    tenant TEXT NOT NULL,
    body TEXT NOT NULL,
    credentials TEXT NOT NULL, -- not in the body, and emptied after their last use
    sent_seq BIGINT NOT NULL,
    owed_seq BIGINT NOT NULL,
    attempts BIGINT NOT NULL,
    due_at BIGINT,
    PRIMARY KEY (run_id, id)
);
CREATE INDEX webhooks_due ON webhooks (tenant, due_at) WHERE due_at IS NOT NULL;
