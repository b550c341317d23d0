-- Replaces a host's state if nobody else has since it was read. It knows none of the rules.
--
-- KEYS: the state's key, and the key of the whole host. They differ only for a scope.
-- Returns: outcome (1 done, 0 conflict, -1 not ours), time, version, state, hold, reset, format.
--
-- A key keeps the layout of format 1, so that workers of release 0.1 go on sharing `hold` and `reset`. Their
-- state is in `version` and `state`. Ours is in `facts_version` and `facts`, in the format `facts_format`.
local LAYOUT = 1
local format, read, version, facts = tonumber(ARGV[1]), ARGV[2], ARGV[3], ARGV[4]
local ttl, known_hold, known_reset = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local holder, wants_reset = KEYS[tonumber(ARGV[8])], ARGV[9] == '1'
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

-- `foreign` is the format of a key that we cannot read, or -1 if it has none.
local function load(key)
  local fields = redis.pcall('HMGET', key, 'format', 'facts_format', 'facts_version', 'facts', 'hold', 'reset')
  if fields.err then
    return { foreign = -1 }
  elseif fields[1] and tonumber(fields[1]) ~= LAYOUT then
    return { foreign = tonumber(fields[1]) or -1 }
  elseif fields[2] and tonumber(fields[2]) ~= format then
    return { foreign = tonumber(fields[2]) or -1 }
  end
  return {
    version = fields[3] or '',
    facts = fields[4] or '',
    hold = tonumber(fields[5]) or 0,
    reset = tonumber(fields[6]) or 0,
  }
end

local own = load(KEYS[1])
local host = KEYS[1] == KEYS[2] and own or load(KEYS[2])
if own.foreign or host.foreign then
  return { -1, now, '', '', 0, 0, own.foreign or host.foreign }
end

local reset = host.reset
local function store(key, ...)
  redis.call('HSET', key, 'format', LAYOUT, 'reset', reset, ...)
  if redis.call('PTTL', key) < ttl then
    -- The extra minute spares the next swaps this step.
    redis.call('PEXPIRE', key, ttl + 60000)
  end
end

-- The host's key records when it was last reset, which voids a scope's hold from before then. Our facts stay,
-- because spending under written limits outlasts a reset. Whoever reads them next forgets the rest.
if wants_reset then
  reset = math.max(now, reset + 1)
  redis.call('HDEL', KEYS[2], 'version', 'state', 'hold')
  store(KEYS[2])
  host.hold = 0
end
if own.reset < reset then
  redis.call('HDEL', KEYS[1], 'version', 'state', 'hold')
  own.hold = 0
end

-- A hold is recorded whether or not the swap wins.
local hold = holder == KEYS[1] and own.hold or host.hold
if known_reset >= reset and known_hold > math.max(hold, now) then
  hold = known_hold
  store(holder, 'hold', hold)
end

if own.version ~= read or known_reset ~= reset or hold > math.max(known_hold, now) then
  if own.facts == '' then
    return { 0, now, own.version, redis.call('HMGET', KEYS[1], 'state')[1] or '', hold, reset, 1 }
  end
  return { 0, now, own.version, own.facts, hold, reset, format }
end
if facts ~= '' then
  store(KEYS[1], 'facts_format', format, 'facts_version', version, 'facts', facts)
  if KEYS[1] ~= KEYS[2] then
    store(KEYS[2])
  end
end
return { 1, now, '', '', hold, reset, format }
