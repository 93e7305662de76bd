-- wrk's requests for serve.py. Every body is new. One batch in eleven holds clicks, and half the events are of new users.
local run, pause, users, regulars, items, candidates
local batches = 0

function init(given)
  run, pause, users, regulars, items, candidates = unpack(given)
  math.randomseed(run)
end

function delay() return tonumber(pause) end

local function item() return math.floor(items * math.random() ^ 3) end

local function rows(count, make)
  local found = {}
  for at = 1, count do found[at] = make(at) end
  return table.concat(found, ",")
end

local function ranking()
  local list = rows(candidates, function() return '{"item":"' .. item() .. '"}' end)
  return string.format('{"context":{"user":"%d","device":"1"},"items":[%s]}', math.random(regulars) - 1, list)
end

local function events()
  batches = batches + 1
  local now = os.time()
  if batches % 11 == 0 then
    return '{"outcome":"click","rows":[' .. rows(100, function(at)
      return string.format('{"request":"%s-%d-%d","time":%d}', run, batches - at % 10 - 1, at, now)
    end) .. "]}"
  end
  return '{"rows":[' .. rows(100, function(at)
    local request = run .. "-" .. batches .. "-" .. at
    local user = at % 2 == 0 and request or math.random(users) - 1
    return string.format('{"request":"%s","time":%d,"user":"%s","item":"%d","device":"1"}', request, now, user, item())
  end) .. "]}"
end

function request()
  return wrk.format("POST", nil, {["Content-Type"] = "application/json"}, wrk.path == "/rank" and ranking() or events())
end

function done(summary, latency)
  local errors = 0
  for _, count in pairs(summary.errors) do errors = errors + count end
  print(string.format('{"requests":%d,"errors":%d,"p50":%f,"p99":%f}', summary.requests, errors,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000))
end
