"""The Lua scripts. Redis does not roll back a failed script, so each one validates before it writes."""

# The fencing check. KEYS[1] is the lease, ARGV[1] the caller's fencing token, and ARGV[2] the number of its
# acknowledged commits. A lower `writes` count in the lease means that Redis has rolled back.
FENCING_CHECK = """
local lease = redis.call('HMGET', KEYS[1], 'token', 'writes')
if lease[1] ~= ARGV[1] then return 'lease expired, or another process is the leader' end
if tonumber(lease[2]) < tonumber(ARGV[2]) then return 'Redis has lost acknowledged writes' end
"""

# Without this flag, Redis rejects a script with a shebang when it is out of memory. Lease renewal and log trimming must
# still run then, because they lead to memory being freed.
_ALLOW_OOM = "#!lua flags=allow-oom\n"

# ARGV is the token, the TTL in milliseconds, the owner and the role. A daemon preempts a temporary leader ('stand-in').
ACQUIRE = f"""{_ALLOW_OOM}
local lease = redis.call('HMGET', KEYS[1], 'token', 'role')
local preempts = lease[2] == 'stand-in' and ARGV[4] == 'daemon'
if lease[1] and lease[1] ~= ARGV[1] and not preempts then return 0 end
redis.call('HSET', KEYS[1], 'token', ARGV[1], 'writes', 0, 'owner', ARGV[3], 'role', ARGV[4], 'stall', '')
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return 1
"""

RELEASE = f"""{_ALLOW_OOM}
if redis.call('HGET', KEYS[1], 'token') == ARGV[1] then redis.call('DEL', KEYS[1]) end
"""

# ARGV[3] is a MessagePack list of [command, index into KEYS, arguments]. The pseudo-command REPLACE takes the index of
# a source key and renames it to its own key, which it deletes if the source does not exist.
_RUN_COMMANDS = """
local commands = cmsgpack.unpack(ARGV[3])
for _, command in ipairs(commands) do
  if command[1] == 'HSET' or command[1] == 'HDEL' then
    local kind = redis.call('TYPE', KEYS[command[2]]).ok
    if kind ~= 'hash' and kind ~= 'none' then return KEYS[command[2]] .. ' is not a hash' end
  end
end
for _, command in ipairs(commands) do
  local key = KEYS[command[2]]
  if command[1] == 'REPLACE' then
    redis.call('UNLINK', key)
    local source = KEYS[command[3][1]]
    if redis.call('EXISTS', source) == 1 then redis.call('RENAME', source, key) end
  else
    redis.call(command[1], key, unpack(command[3]))
  end
end
"""

# The commit. ARGV[4] and ARGV[5] are the optional log entry's id and bytes; KEYS[2] is the log. A `writes` count above
# ARGV[2] identifies a retry of a commit that has already been applied.
COMMIT = f"""#!lua
{FENCING_CHECK}
if tonumber(lease[2]) > tonumber(ARGV[2]) then return 1 end
{_RUN_COMMANDS}
if ARGV[4] then redis.call('HSET', KEYS[2], ARGV[4], ARGV[5]) end
redis.call('HINCRBY', KEYS[1], 'writes', 1)
return 1
"""

EXECUTE_FENCED = f"{_ALLOW_OOM}{FENCING_CHECK}{_RUN_COMMANDS}return 1"

# Redis rejects this script while it is out of memory. It requires only a reader's ACL permissions.
MEMORY_CHECK = "#!lua\nreturn 1"

# Several reads in one atomic step. This also works on a Cluster.
READ = """#!lua flags=no-writes
local results = {}
for index, command in ipairs(cmsgpack.unpack(ARGV[1])) do
  results[index] = redis.call(command[1], KEYS[command[2]], unpack(command[3]))
end
return results
"""
