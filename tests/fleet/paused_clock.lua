-- This goes before the script, and puts it on the test's clock: ARGV[2] is the time, by which keys also expire.
local real, test_time = redis, tonumber(ARGV[2])
local redis = {}
function redis.pcall(command, key, ...)
  if command == 'TIME' then return { math.floor(test_time / 1e6), test_time % 1e6 } end
  if tonumber(real.call('HGET', key, 'expires') or test_time) < test_time then real.call('DEL', key) end
  if command == 'PEXPIRE' then return real.call('HSET', key, 'expires', string.format('%.0f', test_time + ... * 1000)) end
  return real.pcall(command, key, ...)
end
