-- Every operation that gates share, as one script, so that each is atomic.
-- Times are microseconds on this server's clock. A gate only ever sees differences from now.

local epoch_key, gates_key, news_key, key = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local operation, token, gate = ARGV[1], ARGV[2], ARGV[3]

local SECOND = 1e6
local DAY = 86400 * SECOND
-- How long a gate has to send in, and how early it may ask.
local WINDOW, EARLY = SECOND / 2, SECOND / 50
-- How long a gate's place in line is kept past the time it was told to come back.
local GRACE = SECOND / 5
-- How long a gate that says nothing keeps its requests in flight.
local ALIVE = 6 * SECOND
-- Longer than a gate goes on trusting a server that has been replaced, plus a window.
local SETTLE = 2 * SECOND

local clock = redis.call("TIME")
local now = clock[1] * SECOND + clock[2]

local function whole(number)
  return string.format("%.0f", number)
end

local function words(text)
  local found = {}
  for word in string.gmatch(text, "%S+") do
    found[#found + 1] = word
  end
  return found
end

local function keep_until(name, time)
  local millis = math.ceil((time - now) / 1000)
  if redis.call("PTTL", name) < millis then
    redis.call("PEXPIRE", name, whole(millis))
  end
end

local function announce(news)
  redis.call("ZADD", news_key, whole(now), gate .. " " .. news)
  redis.call("ZREMRANGEBYSCORE", news_key, "-inf", whole(now - 2 * DAY))
  keep_until(news_key, now + 2 * DAY)
end

-- `gaps` is clock, delay, clock, delay.
local function stamp(gaps, time)
  for at = 1, #gaps, 2 do
    local field = "c" .. gaps[at]
    redis.call("HSET", key, field, whole(math.max(time, redis.call("HGET", key, field) or 0)))
    keep_until(key, time + gaps[at + 1] + 3600 * SECOND)
  end
end

local operations = {}

-- Returns the token of the epoch, which is one unbroken life of this data.
-- A gate that remembers another has seen data lost, so every host counts as just stamped.
-- The same goes if it has seen the clock leap.
function operations.join(server, new_token, may_found, has_leapt)
  local known = redis.call("HMGET", epoch_key, "server", "token", "since")
  local is_witness = token ~= "" and token ~= known[2]
  if not known[1] and not is_witness and may_found ~= "1" then
    return { "" }
  end
  if known[1] ~= server then
    local since = (known[1] or is_witness) and now + SETTLE or 0
    redis.call("HSET", epoch_key, "server", server, "token", new_token, "since", whole(since))
  elseif has_leapt == "1" or is_witness and known[3] == "0" then
    redis.call("HSET", epoch_key, "since", whole(now + SETTLE))
  end
  keep_until(epoch_key, now + 90 * DAY)
  return { redis.call("HGET", epoch_key, "token") }
end

-- Returns the living gates, and each piece of news since `cursor` with its own time.
function operations.beat(cursor)
  redis.call("ZADD", gates_key, whole(now + ALIVE), gate)
  redis.call("ZREMRANGEBYSCORE", gates_key, "-inf", whole(now))
  keep_until(gates_key, now + ALIVE)
  keep_until(epoch_key, now + 90 * DAY)
  local news = redis.call("ZRANGEBYSCORE", news_key, "(" .. cursor, "+inf")
  table.insert(news, 1, table.concat(redis.call("ZRANGE", gates_key, 0, -1), " "))
  return news
end

function operations.leave()
  redis.call("ZREM", gates_key, gate)
  return {}
end

-- Reads a host, settling what gates that are late or dead have left behind.
local function read_host()
  local host = { stamps = {}, open = {}, line = {}, in_flight = 0 }
  local fields = redis.call("HGETALL", key)
  local function note(gaps, time)
    for at = 1, #gaps, 2 do
      host.stamps[gaps[at]] = math.max(host.stamps[gaps[at]] or 0, time)
    end
  end
  for at = 1, #fields, 2 do
    local field, value = fields[at], fields[at + 1]
    local kind, name = string.sub(field, 1, 2), string.sub(field, 3)
    if kind == "l " then
      local gaps = words(value)
      local starts = tonumber(table.remove(gaps, 1) or "")
      if starts and starts + WINDOW <= now then
        stamp(gaps, starts + WINDOW)
        note(gaps, starts + WINDOW)
        redis.call("HSET", key, field, "")
      elseif starts then
        note(gaps, math.max(starts, now))
        for each = 1, #gaps, 2 do
          host.open[gaps[each]] = true
        end
      end
      if starts or redis.call("ZSCORE", gates_key, words(name)[1]) then
        host.in_flight = host.in_flight + 1
      else
        redis.call("HDEL", key, field)
      end
    elseif kind == "w " then
      local gaps = words(value)
      local since, expires = tonumber(table.remove(gaps, 1)), tonumber(table.remove(gaps, 1))
      if expires > now then
        host.line[field] = { since = since, gaps = gaps }
      else
        redis.call("HDEL", key, field)
      end
    elseif string.match(field, "^c%d+$") then
      note({ string.sub(field, 2) }, tonumber(value))
    else
      host[field] = tonumber(value)
    end
  end
  return host
end

-- When the clocks and the pause allow a request, its longest delay, and whether it must
-- wait to hear of a lease that is still open.
local function due(host, gaps, since)
  local time, longest, is_unsure = math.max(now, host.pause or 0, since), 0, false
  for at = 1, #gaps, 2 do
    local delay = tonumber(gaps[at + 1])
    if delay > 0 then
      time = math.max(time, math.max(host.stamps[gaps[at]] or 0, since) + delay)
      longest, is_unsure = math.max(longest, delay), is_unsure or host.open[gaps[at]] or false
    end
  end
  return time, longest, is_unsure
end

local function count_for(host, day, at_least)
  return math.max(host.day == tonumber(day) and host.count or 0, at_least)
end

local function set_count(day, count)
  redis.call("HSET", key, "day", day, "count", whole(count))
  keep_until(key, now + 2 * DAY)
end

-- Returns "go", "wait" or "spent"; how long from now; when to ask again; and today's count.
function operations.lease(number, gap_text, max_in_flight, has_more, limit, day, own_count)
  local host, gaps = read_host(), words(gap_text)
  local since = tonumber(redis.call("HGET", epoch_key, "since"))
  -- A gate whose clock is behind must not turn the day back.
  if host.day and host.day > tonumber(day) and host.day - day < DAY * 1.5 / SECOND then
    day, own_count = whole(host.day), 0
  end
  local count = count_for(host, day, own_count)
  if limit ~= "0" and count >= tonumber(limit) then
    return { "spent", "0", "0", whole(count) }
  end

  -- Gates take turns: of those that are due, the one that has waited longest goes.
  local place = "w " .. gate .. " " .. gap_text
  local time, longest, is_unsure = due(host, gaps, since)
  local waiting_since, ahead, rivals = host.line[place] and host.line[place].since or now, 0, 0
  for field, other in pairs(host.line) do
    if field ~= place and due(host, other.gaps, since) <= time then
      rivals, ahead = rivals + 1, ahead + (other.since < waiting_since and 1 or 0)
    end
  end
  local free = max_in_flight - host.in_flight
  local function stand_in_line(from, back_at)
    redis.call("HSET", key, place, whole(from) .. " " .. whole(back_at + GRACE) .. " " .. gap_text)
    keep_until(key, back_at + 3600 * SECOND)
    return whole(back_at - now)
  end

  if time > now + EARLY or is_unsure or free <= ahead or ahead > 0 and longest > 0 then
    local back_at = math.max(time + ahead * longest - EARLY / 4, now + (free > 0 and EARLY / 4 or EARLY))
    return { "wait", stand_in_line(waiting_since, back_at), "0", whole(count) }
  end
  redis.call("HSET", key, "l " .. gate .. " " .. number, whole(time) .. " " .. gap_text)
  redis.call("HDEL", key, place)
  keep_until(key, time + longest + 3600 * SECOND)
  if limit ~= "0" then
    count = count + 1
    set_count(day, count)
  end
  local is_shared = has_more == "1" and longest > 0 and rivals > 0
  local again = is_shared and stand_in_line(now, time + (rivals + 1) * longest - EARLY / 4) or "0"
  return { "go", whole(time - now), again, whole(count) }
end

function operations.sent(number, gap_text)
  local field = "l " .. gate .. " " .. number
  stamp(words(gap_text), now)
  if redis.call("HEXISTS", key, field) == 1 then
    redis.call("HSET", key, field, "")
  end
  return {}
end

-- `counted_day` is set for a lease that was counted and not used.
function operations.done(number, counted_day)
  local was_held = redis.call("HDEL", key, "l " .. gate .. " " .. number) == 1
  if was_held and redis.call("HGET", key, "day") == counted_day then
    redis.call("HINCRBY", key, "count", -1)
  end
  return {}
end

function operations.pause(name, left, backoff, url)
  local time = math.max(now + left, redis.call("HGET", key, "pause") or 0)
  redis.call("HSET", key, "pause", whole(time))
  keep_until(key, time + SECOND)
  announce(table.concat({ "pause", whole(time), backoff, url, name }, " "))
  return {}
end

function operations.count(day, at_least)
  local known = redis.call("HMGET", key, "day", "count")
  if tonumber(known[1] or 0) <= tonumber(day) then
    set_count(day, count_for({ day = tonumber(known[1]), count = tonumber(known[2]) }, day, at_least))
  end
  return {}
end

function operations.resume(host, name)
  redis.call("HDEL", key, "pause")
  redis.call("DEL", KEYS[5])
  announce(table.concat({ "resume", whole(now), host, name }, " "))
  return {}
end

-- Returns "copy", its age, its details and its body; or "yours" to fetch; or "busy".
function operations.claim(url, agent, oldest, time_to_fetch)
  for _, name in ipairs({ url .. " ", url .. " " .. agent }) do
    local copy = redis.call("HMGET", key, "at " .. name, "until " .. name, "details " .. name, "body " .. name)
    if copy[1] and now < tonumber(copy[2]) and now - copy[1] < tonumber(oldest) then
      return { "copy", whole(now - copy[1]), copy[3], copy[4] }
    end
  end
  local holder = words(redis.call("HGET", key, "lock " .. url) or "0 nobody")
  if tonumber(holder[1]) > now and redis.call("ZSCORE", gates_key, holder[2]) then
    return { "busy" }
  end
  redis.call("HSET", key, "lock " .. url, whole(now + time_to_fetch) .. " " .. gate)
  keep_until(key, now + time_to_fetch)
  return { "yours" }
end

-- With no details, the fetch failed.
function operations.publish(url, agent, good_for, details, body)
  redis.call("HDEL", key, "lock " .. url)
  if details ~= "" then
    local name = url .. " " .. agent
    redis.call("HSET", key, "at " .. name, whole(now), "until " .. name, whole(now + good_for))
    redis.call("HSET", key, "details " .. name, details, "body " .. name, body)
    keep_until(key, now + good_for)
  end
  return {}
end

if operation ~= "join" and redis.call("HGET", epoch_key, "token") ~= token then
  return redis.error_reply("EPOCH the server has lost its data")
end
-- Every reply ends with the time.
local reply = operations[operation](unpack(ARGV, 4))
table.insert(reply, whole(now))
return reply
