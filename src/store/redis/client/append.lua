-- Appends one entry to a host's log, and returns what the worker has not read. It knows nothing of what entries say.
-- docs/redis-format.md describes the fields.
--
-- KEYS: the log's key, and the key of the whole host. They differ only for a scope.
local LAYOUT = 1
local format, cursor, cursor_stamp = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3]
local entry, summary, ttl = ARGV[4], ARGV[5], tonumber(ARGV[6])
local known_hold, holder = tonumber(ARGV[7]), KEYS[tonumber(ARGV[8])]
local known_reset, wants_reset = tonumber(ARGV[9]), ARGV[10] == '1'
local channel, listens_for = ARGV[11], tonumber(ARGV[12])

-- Redis's own message does not say which command of a script it denied.
local function try(command, ...)
  local result = redis.pcall(command, ...)
  if type(result) == 'table' and result.err then
    return nil, result.err .. ' (' .. command .. ')'
  end
  return result
end

local time, denial = try('TIME')
if denial then
  return redis.error_reply(denial)
end
local clock = time[1] * 1000000 + time[2]

-- Lua would print a time in microseconds with too few digits.
local function digits(micros)
  return string.format('%016.0f', micros)
end

-- `foreign` is the format of a key that we cannot read, or -1 if it has none.
local function load(key)
  local fields, err = try('HMGET', key, 'format', 'log_format', 'hold', 'reset',
    'head', 'stamp', 'base', 'first', 'offset', 'listened', 'e' .. cursor)
  if err then
    return string.find(err, 'WRONGTYPE') and { foreign = -1 } or { err = err }
  elseif fields[1] and tonumber(fields[1]) ~= LAYOUT then
    return { foreign = tonumber(fields[1]) or -1 }
  elseif fields[2] and tonumber(fields[2]) ~= format then
    return { foreign = tonumber(fields[2]) or -1 }
  end
  local function number(index)
    return tonumber(fields[index]) or 0
  end
  return {
    hold = number(3), reset = number(4), head = number(5), stamp = number(6), base = number(7),
    first = number(8), offset = number(9), listened = number(10), at_cursor = fields[11] or '',
  }
end

local own = load(KEYS[1])
local host = KEYS[1] == KEYS[2] and own or load(KEYS[2])
if own.err or host.err then
  return redis.error_reply(own.err or host.err)
elseif own.foreign or host.foreign then
  return { own.foreign or host.foreign }
end

-- Redis may refuse writes and still serve reads. The worker then gets its reading, and the reason.
local refusal, reset = '', host.reset
local function write(...)
  if refusal ~= '' then
    return nil
  end
  local result, err = try(...)
  refusal = err or ''
  return result
end

local function store(key, ...)
  if write('HSET', key, 'format', LAYOUT, 'reset', reset, ...) and (write('PTTL', key) or ttl) < ttl then
    -- The extra minute spares the next entries this step.
    write('PEXPIRE', key, ttl + 60000)
  end
  return refusal == ''
end

-- The host's key records when it was last reset, which voids a scope's hold from before then. The log stays, because
-- spending under written limits outlasts a reset. `version` and `state` are those of release 0.1.
if wants_reset then
  reset = math.max(clock, reset + 1)
  if store(KEYS[2]) and write('HDEL', KEYS[2], 'version', 'state', 'hold') then
    host.hold = 0
  else
    reset = host.reset
  end
end
if own.reset < reset and (own.hold > 0 or own.head == 0) and KEYS[1] ~= KEYS[2] then
  write('HDEL', KEYS[1], 'version', 'state', 'hold')
  own.hold = 0
end

-- The log's clock never runs backwards, even if a new primary's is behind the old one's.
local offset = math.max(own.offset, own.stamp - clock)
if offset > own.offset and entry ~= '' then
  store(KEYS[1], 'offset', offset, 'hold', math.max(own.hold - (offset - own.offset), 0))
end
own.hold = math.max(own.hold - (offset - own.offset), 0)
local now = clock + offset

-- The worker's reading goes on from its cursor if that entry is still here, and is the one that it read.
local is_continuous = cursor > 0 and string.sub(own.at_cursor, 1, 16) == cursor_stamp
local hold = holder == KEYS[1] and own.hold or host.hold
if is_continuous and known_reset >= reset and known_hold - offset > math.max(hold, clock) then
  hold = store(holder, 'hold', known_hold - offset) and known_hold - offset or hold
end

local from, start, start_format = is_continuous and cursor or own.base, '', format
if not is_continuous then
  start_format = own.base > 0 and format or 1
  start = redis.call('HMGET', KEYS[1], own.base > 0 and 'summary' or 'state')[1] or ''
end

-- Calls `use` with the names of the entries from `first` to `last`, in batches that Lua's stack can hold.
local function in_batches(first, last, use)
  for batch = first, last, 1000 do
    local names = {}
    for number = batch, math.min(batch + 999, last) do
      names[#names + 1] = 'e' .. number
    end
    use(names)
  end
end

local entries = {}
in_batches(from + 1, own.head, function(names)
  for _, value in ipairs(redis.call('HMGET', KEYS[1], unpack(names))) do
    entries[#entries + 1] = value or ''
  end
end)

local is_published, base = false, own.base
if entry ~= '' then
  local head, value = own.head + 1, digits(now) .. entry
  local listened = listens_for > 0 and math.max(own.listened, now + listens_for) or own.listened
  if store(KEYS[1], 'log_format', format, 'head', head, 'stamp', now, 'listened', listened, 'e' .. head, value) then
    entries[#entries + 1] = value
    if listened > now then
      is_published = try('PUBLISH', channel, digits(head) .. digits(own.stamp) .. value) ~= nil
    end
    if KEYS[1] ~= KEYS[2] then
      store(KEYS[2])
    end
  end
  -- The entries since the summary before this one stay, for workers that are a little behind.
  if summary ~= '' and is_continuous and cursor > base
    and write('HSET', KEYS[1], 'summary', summary, 'base', cursor, 'first', base) then
    in_batches(math.max(own.first, 1), base - 1, function(names)
      write('HDEL', KEYS[1], unpack(names))
    end)
    base = cursor
  end
end

return {
  0, now, hold > 0 and hold + offset or 0, reset, refusal, is_published and 1 or 0,
  base, from, is_continuous and 1 or 0, start_format, start, entries,
}
