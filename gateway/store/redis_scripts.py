"""The store's operations in Valkey or Redis. Each is one script, so it happens whole or not."""

from .backend import FORMAT, REPEAT_DAYS

OTHER_FORMAT = "WARMGATE_FORMAT "
_BYTES_PER_KEY = 200  # The server's own, for a key with its expiry.

_READS = f"""
local format = redis.call('GET', 'warmgate:format')
if format and format ~= '{FORMAT}' then return redis.error_reply('{OTHER_FORMAT}' .. format) end
"""
# A server that is full or read-only refuses this, and lets a script that has begun to write finish.
_WRITES = f"{_READS} redis.call('SET', 'warmgate:format', '{FORMAT}', 'NX')"

# A day's sums grow by what a writer's totals have grown since it last gave them. Both are in one
# hash, since a server that evicted the totals alone would add them all again.
WRITE_USAGE = f"""{_WRITES}
local day, writer = 'warmgate:counts:' .. ARGV[1], ARGV[2] .. ':'
local function read(field) return cjson.decode(redis.call('HGET', day, field) or '[]') end
local function write(field, counts)
    local texts = {{}}
    for i, count in ipairs(counts) do texts[i] = string.format('%.0f', count) end
    redis.call('HSET', day, field, '[' .. table.concat(texts, ',') .. ']')
end
local held, rows = read('writer:' .. writer)[1] or 0, cjson.decode(ARGV[3])
for names, new in pairs(rows) do
    local old, sum = read('writer:' .. writer .. names), read(names)
    if new[1] > (old[1] or 0) then
        if not sum[1] then redis.call('HSET', day, redis.call('HINCRBY', day, 'rows', 1), names) end
        for i, count in ipairs(new) do sum[i] = (sum[i] or 0) + count - (old[i] or 0) end
        held = held + new[1] - (old[1] or 0)
        write('writer:' .. writer .. names, new)
        write(names, sum)
    end
end
if not next(rows) then return held end
write('writer:' .. writer, {{held}})
redis.call('SADD', 'warmgate:days', ARGV[1])
local now = redis.call('TIME')[1]
redis.call('ZADD', 'warmgate:open_days', now, day)
local closed = now - {(REPEAT_DAYS + 2) * 86400}
for _, old in ipairs(redis.call('ZRANGEBYSCORE', 'warmgate:open_days', 0, closed, 'LIMIT', 0, 1)) do
    for _, field in ipairs(redis.call('HKEYS', old)) do
        if string.sub(field, 1, 7) == 'writer:' then redis.call('HDEL', old, field) end
    end
    redis.call('ZREM', 'warmgate:open_days', old)
end
return held
"""
# As one JSON text, since the client would take far longer over thousands of replies.
READ_USAGE = f"""{_READS}
local day, flat = 'warmgate:counts:' .. ARGV[1], redis.call('HGETALL', 'warmgate:usage:' .. ARGV[1])
for row = 1, tonumber(redis.call('HGET', day, 'rows') or 0) do
    local names = redis.call('HGET', day, row)
    table.insert(flat, names)
    table.insert(flat, redis.call('HGET', day, names))
end
return '[' .. table.concat(flat, ',') .. ']'
"""
DAYS = f"{_READS} return redis.call('SMEMBERS', 'warmgate:days')"

# An id has no colon in it. A tenant's bytes are summed by the time at which they expire, in a few
# coarse buckets, since the server tells nobody when a key goes.
_OF_TENANT = f"""
local function key(kind, id) return 'warmgate:' .. kind .. ':' .. id .. ':' .. ARGV[1] end
local held = 'warmgate:bytes:' .. ARGV[1]
local function book(bucket, bytes)
    if bucket and redis.call('HINCRBY', held, bucket, bytes) <= 0 then
        redis.call('HDEL', held, bucket)
    end
end
local function turn_bytes(id)
    return redis.call('HSTRLEN', key('turn', id), 'items') + {_BYTES_PER_KEY}
end
local function response_bytes(id)
    return redis.call('STRLEN', key('response', id)) + {_BYTES_PER_KEY}
end
local function unbook(id)
    local buckets = redis.call('HMGET', key('turn', id), 'bucket', 'response_bucket')
    book(buckets[1], -turn_bytes(id))
    book(buckets[2], -response_bytes(id))
end
"""
SPACE = f"""{_WRITES} {_OF_TENANT}
local own, now, buckets = 0, tonumber(redis.call('TIME')[1]), redis.call('HGETALL', held)
for i = 1, #buckets, 2 do
    if tonumber(buckets[i]) > now then own = own + buckets[i + 1]
    else redis.call('HDEL', held, buckets[i]) end
end
local info = redis.pcall('INFO', 'memory')
local function figure(name)
    return type(info) == 'string' and tonumber(string.match(info, '\\n' .. name .. ':(%d+)')) or 0
end
local total = figure('maxmemory')
if total == 0 then total = figure('total_system_memory') end
return {{own, total - figure('used_memory'), total}}
"""
WRITE_RESPONSE = f"""{_WRITES} {_OF_TENANT}
local id, milliseconds = ARGV[2], tonumber(ARGV[6])
local width = 2 ^ math.max(0, math.ceil(math.log(milliseconds / 32000) / math.log(2)))
local ends = redis.call('TIME')[1] + 1 + milliseconds / 1000
local bucket = string.format('%.0f', math.ceil(ends / width) * width)
unbook(id)
redis.call('HSET', key('turn', id), 'previous', ARGV[3], 'items', ARGV[4], 'bucket', bucket,
    'response_bucket', bucket)
redis.call('SET', key('response', id), ARGV[5], 'PX', ARGV[6])
book(bucket, turn_bytes(id) + response_bytes(id))
for _, one in ipairs(cjson.decode(ARGV[7])) do
    local left = redis.call('PTTL', key('turn', one))
    if left ~= -2 and left < milliseconds then
        redis.call('PEXPIRE', key('turn', one), ARGV[6])
        local before = redis.call('HGET', key('turn', one), 'bucket')
        if before ~= bucket then
            book(before, -turn_bytes(one))
            book(bucket, turn_bytes(one))
            redis.call('HSET', key('turn', one), 'bucket', bucket)
        end
    end
end
"""
READ_RESPONSE = f"{_READS} {_OF_TENANT} return redis.call('GET', key('response', ARGV[2]))"
# Two replies for any number of turns: a list of their ids and sizes, and all their items.
READ_TURNS = f"""{_READS} {_OF_TENANT}
local id, turns, items = ARGV[2], {{}}, {{}}
local most = tonumber(ARGV[3]) * redis.call('EXISTS', key('response', id))
while id ~= '' and #turns < most do
    local turn = redis.call('HMGET', key('turn', id), 'previous', 'items')
    if not turn[1] then break end
    table.insert(turns, cjson.encode({{id, turn[1], #turn[2]}}))
    table.insert(items, turn[2])
    id = turn[1]
end
return {{'[' .. table.concat(turns, ',') .. ']', table.concat(items)}}
"""
# It deletes first, since a server that is full refuses a script that begins with another write.
DELETE_RESPONSE = f"""{_READS} {_OF_TENANT}
if redis.call('EXISTS', key('response', ARGV[2])) == 0 then return 0 end
redis.call('HDEL', key('turn', ARGV[2]), 'previous')
unbook(ARGV[2])
redis.call('DEL', key('response', ARGV[2]), key('turn', ARGV[2]))
return 1
"""
