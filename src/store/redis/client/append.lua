-- Appends one entry to a host's feed, and returns the entries that the worker has not read. It knows nothing of what
-- they say. docs/redis-format.md describes the fields.
--
-- It runs for every call, so it is written for speed. What comes as text is kept as text where it can be, and `+ 0`
-- stands for `tonumber`, since in Redis each use of a global or of a library function is dear.
--
-- KEYS: the feed's key, and for a scope the key of the whole host.
local LAYOUT, FORMAT = '1', '2'
local KEYS, ARGV, type, attempt, format = KEYS, ARGV, type, redis.pcall, string.format
local key, host_key = KEYS[1], KEYS[2] or KEYS[1]
local cursor_text, cursor_stamp, entry, ttl, known_reset = ARGV[1], ARGV[2], ARGV[3], ARGV[4] + 0, ARGV[5] + 0
local holder, database = ARGV[6] == '1' and host_key or key, ARGV[7]
-- Most requests end there.
local known_hold, reset_token, summary, listens_for = ARGV[8], ARGV[9], ARGV[10], ARGV[11]

-- Redis's own message does not say which command of a script it denied.
local function try(command, ...)
  local result = attempt(command, ...)
  if type(result) == 'table' and result.err then
    return nil, result.err .. ' (' .. command .. ')'
  end
  return result
end

local function digits(number)
  return format('%016d', number)
end

-- The reply that ends the script if a key cannot be used: an error, or the key's format, which is -1 if it has none.
local function unusable(key, fields, err)
  if err then
    return string.find(err, 'WRONGTYPE') and { -1 } or redis.error_reply(err)
  elseif not fields[1] then
    -- Only a key that is not there has a time to live of -2.
    return (try('PTTL', key) or -2) ~= -2 and { -1 } or nil
  elseif fields[1] ~= LAYOUT then
    return { tonumber(fields[1]) or -1 }
  elseif fields[2] and fields[2] ~= FORMAT then
    return { tonumber(fields[2]) or -1 }
  end
end

local time, err = try('TIME')
if err then
  return redis.error_reply(err)
end
local own, err = try('HMGET', key, 'format', 'feed_format', 'hold', 'reset',
  'head', 'stamp', 'base', 'offset', 'listened', 'expires')
local host, fault = own, unusable(key, own, err)
if not fault and key ~= host_key then
  host, err = try('HMGET', host_key, 'format', 'feed_format', 'hold', 'reset')
  fault = unusable(host_key, host, err)
end
if fault then
  return fault
end

local clock, cursor = time[1] * 1000000 + time[2], cursor_text + 0
local own_hold, host_hold, reset = (own[3] or 0) + 0, (host[3] or 0) + 0, (host[4] or 0) + 0
local head, last_stamp, base = (own[5] or 0) + 0, own[6] or '0000000000000000', (own[7] or 0) + 0
local old_offset, listened, expires = (own[8] or 0) + 0, (own[9] or 0) + 0, (own[10] or 0) + 0

-- Redis may refuse writes and still serve reads. The worker then gets its reading, and the reason.
local denial
local function write(...)
  if not denial then
    local result, err = try(...)
    denial = err
    return result
  end
end

-- Writes the fields that every release looks for, with any others, and sees to it that the key lasts.
local function store(key, ...)
  if write('HSET', key, 'format', LAYOUT, 'reset', reset, ...) and (write('PTTL', key) or ttl) < ttl + 60000 then
    write('PEXPIRE', key, ttl + 120000)
  end
  return not denial
end

-- The host's key records when it was last reset, which voids a scope's hold from before then. The feed stays, because
-- spending under written limits outlasts a reset. `version` and `state` are those of release 0.1.
if reset_token and reset_token ~= '' and redis.call('HMGET', host_key, 'reset_token')[1] ~= reset_token then
  local before = reset
  reset = math.max(clock, reset + 1)
  if store(host_key) and write('HDEL', host_key, 'version', 'state', 'hold') then
    write('HSET', host_key, 'reset_token', reset_token)
    host_hold = 0
    own_hold = key == host_key and 0 or own_hold
  else
    reset = before
  end
end
local is_marked = own[2] and (key == host_key or tonumber(own[4] or 0) >= reset)
if key ~= host_key and tonumber(own[4] or 0) < reset then
  write('HDEL', key, 'version', 'state', 'hold')
  own_hold = 0
end

-- The feed's clock never runs backwards, even if a new primary's is behind the old one's.
local offset = old_offset
if clock + offset < last_stamp + 0 then
  offset = last_stamp - clock
  own_hold = math.max(own_hold - (offset - old_offset), 0)
  if entry ~= '' then
    store(key, 'offset', offset, 'hold', own_hold)
  end
end
local now = clock + offset

-- The worker's reading goes on from its cursor if that entry is still here, and is the one that it read.
local is_continuous = cursor > 0 and cursor == head and cursor_stamp == last_stamp
if cursor > 0 and cursor < head then
  is_continuous = string.sub(redis.call('HMGET', key, 'e' .. cursor_text)[1] or '', 1, 16) == cursor_stamp
end
local from, start_format, start = cursor, 0, ''
if not is_continuous then
  from, start_format = base, base > 0 and 2 or 1
  start = redis.call('HMGET', key, base > 0 and 'summary' or 'state')[1] or ''
end

-- A worker that has lost its place may not know the feed's clock, so its hold waits for its next request.
local hold = holder == key and own_hold or host_hold
if known_hold and is_continuous and known_reset >= reset and known_hold - offset > math.max(hold, clock) then
  hold = store(holder, 'hold', known_hold - offset) and known_hold - offset or hold
end

-- Runs a command on the entries from `first` to `last`, in batches that Lua's stack can hold. Adds what it reads to `into`.
local function on_entries(command, first, last, into)
  for batch = first, last, 1000 do
    local names = {}
    for number = batch, math.min(batch + 999, last) do
      names[#names + 1] = format('e%d', number)
    end
    local values = (into and try or write)(command, key, unpack(names))
    for index = 1, into and #names or 0 do
      into[#into + 1] = values[index] or ''
    end
  end
end

local entries, is_appended, is_published = {}, false, false
on_entries('HMGET', from + 1, head, entries)

if entry ~= '' then
  -- `expires` spares most entries this step.
  if not is_marked or expires < now + ttl * 1000 or not host[1] then
    store(key, 'feed_format', FORMAT)
    if key ~= host_key then
      store(host_key)
    end
    write('HSET', key, 'expires', now + (ttl + 60000) * 1000)
  end
  local number, stamp = format('%d', head + 1), digits(now)
  is_appended = write('HSET', key, 'head', number, 'stamp', stamp, 'e' .. number, stamp .. entry) ~= nil
  if listens_for and listens_for ~= '0' and now + listens_for > listened then
    listened = now + listens_for
    write('HSET', key, 'listened', listened)
  end
  -- A key that was lost may have had listeners, who find that out by its first entry.
  if is_appended and (listened > now or head == 0) then
    is_published = try('PUBLISH', key .. '@' .. database, digits(head + 1) .. last_stamp .. stamp .. entry) ~= nil
  end
  -- The entries since the summary before this one stay, for workers that are a little behind.
  if summary and summary ~= '' and is_continuous and cursor > base then
    local first = tonumber(redis.call('HMGET', key, 'first')[1] or 1)
    if write('HSET', key, 'summary', summary, 'base', cursor_text) then
      on_entries('HDEL', first, base - 1)
      write('HSET', key, 'first', math.max(base, 1))
      base = cursor
    end
  end
end

local reply = { now, is_published and 2 or is_appended and 1 or 0, base, entries }
-- Most replies end there.
if hold > clock or reset ~= known_reset or not is_continuous or denial then
  reply[5] = { hold > clock and hold + offset or 0, reset, from, start_format, start, denial or '' }
end
return reply
