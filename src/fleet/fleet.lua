-- Every operation that gates share, as one script, so that each is atomic.
-- Times are microseconds on this server's clock. A gate only ever sees differences from now.
--
-- All that a gap depends on is in one hash, with the epoch's token. A server evicts whole keys,
-- so a call that finds the token knows that no clock is missing, whatever else has been evicted.
-- News and copies of robots.txt have keys of their own, since losing them shortens no gap.

local state_key, news_key, old_epoch_key, old_gates_key, copies_key = unpack(KEYS)
local operation, token, gate = ARGV[1], ARGV[2], ARGV[3]

local SECOND = 1e6
local HOUR = 3600 * SECOND
local DAY = 24 * HOUR
-- How long a gate has to send in, and how early it may ask.
local WINDOW, EARLY = SECOND / 2, SECOND / 50
-- How long a gate's place in line is kept past the time it was told to come back.
local GRACE = SECOND / 5
-- How long a gate that says nothing keeps its requests in flight.
local ALIVE = 6 * SECOND
-- Longer than a gate goes on trusting a server that has been replaced, plus a window.
local SETTLE = 2 * SECOND
-- How long gates fetch a file without waiting for each other, once it did not fit.
local UNSHARED = 60 * SECOND
-- How many records a sweep looks at. Each new record pays for one, so sweeps keep up.
local SWEEP = 20
-- How long the state outlives the last gate, unless an expiry would let the server evict it.
local STATE_LIFE = 90 * DAY
-- An expired copy tells a gate that is new to a site which rules to keep if the file has gone missing.
local KEEP_EXPIRED = 2 * DAY
local MAX_NEWS = 2000
local MAX_COPY_BYTES = 256 * 2 ^ 20

local clock = redis.call("TIME")
local now = clock[1] * SECOND + clock[2]

local function whole(number)
  return string.format("%.0f", number)
end

local function split(text, pattern)
  local found = {}
  for part in string.gmatch(text, pattern) do
    found[#found + 1] = part
  end
  return found
end

-- From "clock delay clock delay" to each clock's delay.
local function parse_gaps(text)
  local gaps = {}
  for number, delay in string.gmatch(text, "(%d+) (%d+)") do
    gaps[number] = tonumber(delay)
  end
  return gaps
end

local function keep_until(key, time)
  local millis = math.ceil((time - now) / 1000)
  if redis.call("PTTL", key) < millis then
    redis.call("PEXPIRE", key, whole(millis))
  end
end

local function read(field)
  local packed = redis.call("HGET", state_key, field)
  return packed and cmsgpack.unpack(packed)
end

local function write(field, value)
  redis.call("HSET", state_key, field, cmsgpack.pack(value))
end

local function announce(news)
  redis.call("ZADD", news_key, whole(now), gate .. " " .. news)
  keep_until(news_key, now + 2 * DAY)
end

-- Deletes some records that have expired. A full server lets a script write once it has deleted.
local function sweep()
  local cursor = redis.call("HGET", state_key, "cursor") or "0"
  redis.call("HDEL", state_key, "cursor")
  local page = redis.call("HSCAN", state_key, cursor, "MATCH", "pace *", "COUNT", SWEEP)
  for at = 1, #page[2], 2 do
    if cmsgpack.unpack(page[2][at + 1]).expires < now then
      redis.call("HDEL", state_key, page[2][at])
    end
  end
  redis.call("HSET", state_key, "cursor", page[1])
end

local function living_gates()
  local gates = read("gates") or {}
  for name, alive_until in pairs(gates) do
    gates[name] = alive_until > now and alive_until or nil
  end
  return gates
end

-- Gates of version 0.1 keep their clocks in other keys. While one runs, it may have just sent to any host.
local function yield_to_old_gates()
  local has_any = redis.call("EXISTS", old_gates_key) == 1
  if has_any then
    redis.call("HSET", state_key, "since", whole(now + SETTLE))
  end
  return has_any
end

local operations = {}

-- Returns the token of the epoch, which is one unbroken life of this data.
-- A gate that remembers another has seen data lost, so every host counts as just stamped.
-- The same goes if it has seen the clock leap, or if the server may have evicted an earlier epoch.
-- The second value says whether that last is the only cause.
function operations.join(server, new_token, may_found, has_leapt, has_evicted)
  local known = redis.call("HMGET", state_key, "server", "token", "since")
  local is_witness = token ~= "" and token ~= known[2]
  if not known[1] and not is_witness and may_found ~= "1" then
    return { "" }
  end
  local suspects_eviction = not known[1] and not is_witness and has_evicted == "1"
  if known[1] ~= server then
    local has_past = known[1] or is_witness or suspects_eviction or redis.call("EXISTS", old_epoch_key) == 1
    local since = has_past and now + SETTLE or 0
    redis.call("HSET", state_key, "server", server, "token", new_token, "since", whole(since))
    keep_until(state_key, now + STATE_LIFE)
  elseif has_leapt == "1" or is_witness and known[3] == "0" then
    redis.call("HSET", state_key, "since", whole(now + SETTLE))
  end
  return { redis.call("HGET", state_key, "token"), suspects_eviction and "1" or "0" }
end

-- Of two denials of one domain, the later is kept. An `expires` of 0 is never.
function operations.deny(domain, changed_at, expires, text)
  local denials = read("denials") or {}
  if not denials[domain] or denials[domain].changed_at < tonumber(changed_at) then
    denials[domain] = { changed_at = tonumber(changed_at), expires = tonumber(expires), text = text }
    for name, denial in pairs(denials) do
      denials[name] = (denial.expires == 0 or denial.expires > now) and denial or nil
    end
    write("denials", denials)
    redis.call("HSET", state_key, "denials version", whole(now) .. " " .. domain)
  end
  return {}
end

-- Their version, and unless the gate knows that one, all of them as a JSON array.
local function denials_since(known_version)
  local version, texts = redis.call("HGET", state_key, "denials version") or "", {}
  for _, denial in pairs(version ~= known_version and read("denials") or {}) do
    texts[#texts + 1] = denial.text
  end
  return version, "[" .. table.concat(texts, ",") .. "]"
end

-- Returns the living gates, whether an old one runs, the denials, and each piece of news since `cursor`.
function operations.beat(cursor, evicts_only_volatile, denials_version)
  local gates, names = living_gates(), {}
  gates[gate] = now + ALIVE
  -- This write shows whether the server is full. One that is must still be tidied.
  local written = redis.pcall("HSET", state_key, "gates", cmsgpack.pack(gates))
  sweep()
  redis.call("ZREMRANGEBYRANK", news_key, 0, -MAX_NEWS - 1)
  redis.call("ZREMRANGEBYSCORE", news_key, "-inf", whole(now - 2 * DAY))
  if type(written) == "table" then
    return written
  end
  if evicts_only_volatile == "1" then
    redis.call("PERSIST", state_key)
  else
    keep_until(state_key, now + STATE_LIFE)
  end
  for name in pairs(gates) do
    names[#names + 1] = name
  end
  local reply = { table.concat(names, " "), yield_to_old_gates() and "1" or "0", denials_since(denials_version) }
  for _, news in ipairs(redis.call("ZRANGEBYSCORE", news_key, "(" .. cursor, "+inf")) do
    reply[#reply + 1] = news
  end
  return reply
end

function operations.leave()
  local gates = living_gates()
  gates[gate] = nil
  write("gates", gates)
  return {}
end

local function keep(record, time)
  record.expires = math.max(record.expires, time)
end

local function stamp(record, gaps, time)
  record.after_robots_txt = nil
  for number, delay in pairs(gaps) do
    record.stamps[number] = math.max(record.stamps[number] or 0, time)
    keep(record, time + delay + HOUR)
  end
end

-- A request is booked under several names, one on each line, and is bound by the records of all.
local function read_records(names)
  local records, resumed_at = {}, 0
  for _, name in ipairs(split(names, "[^\n]+")) do
    local record = read("pace " .. name) or { stamps = {}, leases = {}, line = {}, expires = 0, is_new = true }
    records[name], resumed_at = record, math.max(resumed_at, record.resumed_at or 0)
  end
  -- A resume under one name ends the pause and any slowdown under the others.
  for _, record in pairs(records) do
    if record.pause and record.paused_at < resumed_at then
      record.pause = nil
    end
    if record.feedback and record.feedback.at < resumed_at then
      record.feedback = nil
    end
  end
  return records
end

local function write_records(records)
  for name, record in pairs(records) do
    local is_new = record.is_new
    record.is_new = nil
    write("pace " .. name, record)
    if is_new then
      sweep()
    end
  end
end

local function update(records, change)
  for _, record in pairs(records) do
    change(record)
  end
  write_records(records)
end

-- Settles what gates that are late or dead have left behind. A lease is open while it has `starts`.
local function settle(record)
  for id, lease in pairs(record.leases) do
    if lease.starts and lease.starts + WINDOW <= now then
      stamp(record, lease.gaps, lease.starts + WINDOW)
      record.leases[id] = {}
    elseif not lease.starts and not living_gates()[string.match(id, "%S+")] then
      record.leases[id] = nil
    end
  end
  for id, place in pairs(record.line) do
    record.line[id] = place.expires > now and place or nil
  end
end

-- What the records say together.
local function combine(records)
  local host = { stamps = {}, open = {}, line = {}, in_flight = 0, pause = 0, turn = 0 }
  local is_counted = {}
  local function note(number, time)
    host.stamps[number] = math.max(host.stamps[number] or 0, time)
  end
  for _, record in pairs(records) do
    settle(record)
    host.pause, host.turn = math.max(host.pause, record.pause or 0), math.max(host.turn, record.turn or 0)
    host.after_robots_txt = record.after_robots_txt
    for number, time in pairs(record.stamps) do
      note(number, time)
    end
    for id, lease in pairs(record.leases) do
      host.in_flight, is_counted[id] = host.in_flight + (is_counted[id] and 0 or 1), true
      for number in pairs(lease.gaps or {}) do
        note(number, math.max(lease.starts, now))
        host.open[number] = true
      end
    end
    for id, place in pairs(record.line) do
      host.line[id] = place
    end
  end
  return host
end

local function newest_feedback(records)
  local newest = { version = 0, text = "", at = now }
  for _, record in pairs(records) do
    newest = record.feedback and record.feedback.version > newest.version and record.feedback or newest
  end
  return newest
end

-- When the clocks and the pause allow a request, its longest delay, and whether it must
-- wait to hear of a lease that is still open.
local function due(host, gaps, since)
  local time, longest, is_unsure = math.max(now, host.pause, since), 0, false
  for number, delay in pairs(gaps) do
    if delay > 0 then
      time = math.max(time, math.max(host.stamps[number] or 0, since) + delay)
      longest, is_unsure = math.max(longest, delay), is_unsure or host.open[number] or false
    end
  end
  return time, longest, is_unsure
end

-- The day that is running and its count. A gate whose clock is behind must not turn the day back.
local function today(records, own_day, own_count)
  local day, count = tonumber(own_day), tonumber(own_count)
  for _, record in pairs(records) do
    if record.day == day then
      count = math.max(count, record.count)
    elseif record.day and record.day > day and record.day - own_day < DAY * 1.5 / SECOND then
      day, count = record.day, record.count
    end
  end
  return day, count
end

local function set_count(record, day, count)
  record.day, record.count = day, count
  keep(record, now + 2 * DAY)
end

-- Returns "go", "wait" or "spent"; how long from now; when to ask again; and today's count.
-- With "go" come the site's feedback and its age.
function operations.lease(
  names, number, gap_text, max_in_flight, has_more, limit, own_day, own_count, weight, page_of, usual_gaps
)
  yield_to_old_gates()
  local records, gaps = read_records(names), parse_gaps(gap_text)
  local host, since = combine(records), tonumber(redis.call("HGET", state_key, "since"))
  local day, count = today(records, own_day, own_count)
  if limit ~= "0" and count >= tonumber(limit) then
    return { "spent", "0", "0", whole(count) }
  end

  -- Gates take turns by weight, as crawlers do in one gate. Of those that are due, the lowest turn goes.
  local own_place = gate .. " " .. usual_gaps
  local time, longest, is_unsure = due(host, gaps, since)
  local place = host.line[own_place] or { since = now, turn = host.turn + 1 / weight }
  local next_place = { since = now, turn = math.max(host.turn, place.turn) + 1 / weight }
  local ahead, ahead_next, rivals = 0, 0, 0
  for id, other in pairs(host.line) do
    if id ~= own_place and due(host, other.gaps, since) <= time then
      local is_ahead = other.turn < place.turn or other.turn == place.turn and other.since < place.since
      rivals, ahead = rivals + 1, ahead + (is_ahead and 1 or 0)
      ahead_next = ahead_next + (other.turn <= next_place.turn and 1 or 0)
    end
  end
  -- At a domain, a host's page shares the slot of its robots.txt.
  if page_of ~= "0" and host.after_robots_txt == page_of and not is_unsure then
    time, ahead, rivals = now, 0, 0
  end
  local free = max_in_flight - host.in_flight
  local function stand_in_line(record, at, back_at)
    record.line[own_place] = { since = at.since, turn = at.turn, expires = back_at + GRACE, gaps = gaps }
    keep(record, back_at + HOUR)
  end

  if time > now + EARLY or is_unsure or free <= ahead or ahead > 0 and longest > 0 then
    local back_at = math.max(time + ahead * longest - EARLY / 4, now + (free > 0 and EARLY / 4 or EARLY))
    update(records, function(record)
      stand_in_line(record, place, back_at)
    end)
    return { "wait", whole(back_at - now), "0", whole(count) }
  end
  -- A heavy crawler keeps its place even if it sends one request at a time.
  local keeps_place = longest > 0 and (has_more == "1" or weight ~= "1")
  local next_turn_at = time + (ahead_next + 1) * longest - EARLY / 4
  local back_at = keeps_place and rivals > 0 and next_turn_at or now
  count = count + (limit ~= "0" and 1 or 0)
  update(records, function(record)
    record.leases[gate .. " " .. number], record.line[own_place] = { starts = time, gaps = gaps }, nil
    record.turn = math.max(host.turn, place.turn)
    keep(record, time + longest + HOUR)
    if limit ~= "0" then
      set_count(record, day, count)
    end
    if keeps_place then
      stand_in_line(record, next_place, next_turn_at)
    end
  end)
  local feedback = newest_feedback(records)
  return { "go", whole(time - now), whole(back_at - now), whole(count), feedback.text, whole(now - feedback.at) }
end

function operations.sent(names, number, gap_text, ago, robots_txt_of, has_ended)
  local id, gaps = gate .. " " .. number, parse_gaps(gap_text)
  update(read_records(names), function(record)
    stamp(record, gaps, now - ago)
    record.after_robots_txt = robots_txt_of ~= "0" and robots_txt_of or nil
    record.leases[id] = has_ended ~= "1" and record.leases[id] and {} or nil
  end)
  return {}
end

-- `counted_day` is set for a lease that was counted and not used.
function operations.done(names, number, counted_day)
  local id = gate .. " " .. number
  update(read_records(names), function(record)
    if record.leases[id] and record.day == tonumber(counted_day) then
      record.count = record.count - 1
    end
    record.leases[id] = nil
  end)
  return {}
end

function operations.pause(names, key, left, backoff, url, cause)
  local records, time = read_records(names), now + left
  for _, record in pairs(records) do
    time = math.max(time, record.pause or 0)
  end
  update(records, function(record)
    record.pause, record.paused_at = time, now
    keep(record, time + SECOND)
  end)
  announce(table.concat({ "pause", whole(time), backoff, url, key }, " ") .. "\n" .. cause)
  return {}
end

-- Returns nothing, or else the feedback that it has kept in place of this, and its age.
function operations.feedback(names, version, text)
  local records = read_records(names)
  local known = newest_feedback(records)
  if known.version >= tonumber(version) then
    return { known.text, whole(now - known.at) }
  end
  update(records, function(record)
    record.feedback = { version = tonumber(version), text = text, at = now }
    keep(record, now + DAY)
  end)
  return {}
end

-- Returns how long it is until the time that was booked is over.
function operations.book(names, time)
  local records, from = read_records(names), 0
  for _, record in pairs(records) do
    from = math.max(from, record.booked_until or 0)
  end
  -- Timers fire late, and a transfer may make up for a little of that.
  from = from + EARLY > now and from or now
  update(records, function(record)
    record.booked_until = from + time
    keep(record, from + time + SECOND)
  end)
  return { whole(math.max(from + time - now, 0)) }
end

function operations.count(names, own_day, own_count)
  local records = read_records(names)
  local day, count = today(records, own_day, own_count)
  update(records, function(record)
    set_count(record, day, count)
  end)
  return {}
end

function operations.resume(host, key)
  update(read_records(key .. "\n" .. host), function(record)
    record.pause, record.resumed_at = nil, now
  end)
  redis.call("DEL", copies_key)
  announce(table.concat({ "resume", whole(now), host, key }, " "))
  return {}
end

-- How many more bytes of copies fit, and the bytes held, by the hour at which they expire.
-- Copies get a quarter of the server's memory, and never its last quarter.
local function room_for_copies()
  local held, total = read("copies") or {}, 0
  for hour, bytes in pairs(held) do
    held[hour] = hour * HOUR > now and bytes or nil
    total = total + (held[hour] or 0)
  end
  local memory = redis.call("INFO", "memory")
  local used = tonumber(string.match(memory, "\nused_memory:(%d+)") or 0)
  local limit = tonumber(string.match(memory, "\nmaxmemory:(%d+)") or 0)
  local room = MAX_COPY_BYTES - total
  if limit > 0 then
    room = math.min(room, limit / 4 - total, limit * 3 / 4 - used)
  end
  return math.max(room, 0), held
end

-- Returns "copy", its age, its details and its body; or "busy";
-- or "yours" to fetch, the room for it, and the details and body of any expired copy.
function operations.claim(url, agent, oldest, time_to_fetch)
  for _, name in ipairs({ url .. " ", url .. " " .. agent }) do
    local copy = redis.call("HMGET", copies_key, "at " .. name, "until " .. name, "details " .. name, "body " .. name)
    if copy[1] and now < tonumber(copy[2]) and now - copy[1] < tonumber(oldest) then
      return { "copy", whole(now - copy[1]), copy[3], copy[4] }
    end
  end
  local lock = split(redis.call("HGET", copies_key, "lock " .. url) or "0", "%S+")
  local is_held, holder = tonumber(lock[1]) > now, lock[2]
  if is_held and holder and living_gates()[holder] then
    return { "busy" }
  end
  local room, is_unshared = room_for_copies(), is_held and not holder
  if room > 0 and not is_unshared then
    redis.call("HSET", copies_key, "lock " .. url, whole(now + time_to_fetch) .. " " .. gate)
    keep_until(copies_key, now + time_to_fetch)
  end
  local last = redis.call("HMGET", copies_key, "details " .. url .. " ", "body " .. url .. " ")
  return { "yours", whole(room), last[1] or "", last[2] or "" }
end

-- A host's key lives as long as its newest copy, which must not keep the others.
local function drop_expired_copies()
  for _, field in ipairs(redis.call("HKEYS", copies_key)) do
    local name = string.match(field, "^until (.*)")
    if name and tonumber(redis.call("HGET", copies_key, field)) + KEEP_EXPIRED <= now then
      redis.call("HDEL", copies_key, field, "at " .. name, "details " .. name, "body " .. name, "booked " .. name)
    end
  end
end

-- A `size` of 0 means that the fetch failed. With no details, the gate knew that it would not fit.
function operations.publish(url, agent, good_for, size, details, body)
  local was_locked = redis.call("HDEL", copies_key, "lock " .. url) == 1
  if size == "0" then
    return {}
  end
  drop_expired_copies()
  local room, held = room_for_copies()
  if details ~= "" and tonumber(size) <= room then
    local name, hour = url .. " " .. agent, whole(math.ceil((now + good_for + KEEP_EXPIRED) / HOUR))
    -- The copy that this replaces gives its room back.
    local old_hour, old_size = unpack(split(redis.call("HGET", copies_key, "booked " .. name) or "0 0", "%S+"))
    held[old_hour] = held[old_hour] and math.max(held[old_hour] - old_size, 0)
    redis.call("HSET", copies_key, "booked " .. name, hour .. " " .. size)
    redis.call("HSET", copies_key, "at " .. name, whole(now), "until " .. name, whole(now + good_for))
    redis.call("HSET", copies_key, "details " .. name, details, "body " .. name, body)
    keep_until(copies_key, now + good_for + KEEP_EXPIRED)
    held[hour] = (held[hour] or 0) + size
    write("copies", held)
  elseif was_locked then
    -- A lock with no holder keeps the gates that are waiting from fetching one after another.
    redis.call("HSET", copies_key, "lock " .. url, whole(now + UNSHARED))
    keep_until(copies_key, now + UNSHARED)
  end
  return {}
end

if operation ~= "join" and redis.call("HGET", state_key, "token") ~= token then
  return redis.error_reply("EPOCH the server has lost its data")
end
-- Every reply but an error ends with the time.
local reply = operations[operation](unpack(ARGV, 4))
table.insert(reply, whole(now))
return reply
