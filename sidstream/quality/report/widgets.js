// The page's boxes and lists. User-provided text is inserted only as text nodes.

const formatCount = (count, noun, plural = `${noun}s`) => `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
const getItemName = (item) => item.title || `item id ${item.id}`;

function createElement(tag, properties, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  // Dragging over a link then selects its text.
  if (tag === "a") created.draggable = false;
  created.append(...children.filter(Boolean));
  return created;
}

const getAddress = (prefix, id) => `#${new URLSearchParams(id === undefined ? { prefix } : { prefix, item: id })}`;
const createWarning = (text) => createElement("small", { className: "warning" }, text);

function createItemLink(item) {
  const id = item.title && createElement("span", {}, `item id ${item.id}`);
  return createElement("a", { href: getAddress(item.prefix, item.id), className: item.isColliding ? "colliding" : "" },
    createElement("span", { className: "name" }, getItemName(item)),
    createElement("small", {}, createElement("span", {}, `SID ${item.sid}`), id && " · ", id),
    item.isColliding && createWarning("shares its SID"));
}

// `names` are those of a few of the node's items.
function createPrefixLink(node, names) {
  return createElement("a", { href: getAddress(node.prefix), title: names.join("\n"), className: node.colliding ? "colliding" : "" },
    createElement("span", { className: "heading" },
      createElement("b", {}, node.prefix), " ", createElement("small", {}, formatCount(node.size, "item"))),
    node.colliding && createWarning(`${node.colliding.toLocaleString("en")} share an SID`),
    ...names.map((name) => createElement("span", { className: "name" }, name)));
}

// `items` all have one SID.
function createCollisionLink(items, count) {
  const [{ sid, prefix, id }] = items;
  return createElement("a", { href: getAddress(prefix, id) },
    createElement("span", { className: "heading" },
      createElement("b", {}, `SID ${sid}`), " ", createWarning(formatCount(count, "item"))),
    ...items.map((item) => createElement("span", { className: "name" },
      createElement("small", {}, `item id ${item.id}`), " ", item.title)));
}

// Fills `list` with a link for each entry, a page at a time. The first page extends at least to `requiredIndex`.
function renderList(list, entries, createLink, pageSize, requiredIndex = 0) {
  function appendLinks(start, end) {
    const links = entries.slice(start, end).map((entry, index) => Object.assign(createLink(entry, start + index), { tabIndex: -1 }));
    for (const link of links) list.append(link);
    if (end < entries.length) {
      const more = createElement("button", { tabIndex: -1 }, `Show more (${(entries.length - end).toLocaleString("en")} left)`);
      more.onclick = () => {
        more.remove();
        appendLinks(end, end + pageSize)[0].focus();
      };
      list.append(more);
    }
    return links;
  }
  list.replaceChildren();
  list.scrollTop = 0;
  const [first] = appendLinks(0, Math.max(pageSize, requiredIndex + 1));
  if (first) first.tabIndex = 0;
}

function makeTabStop(link) {
  for (const other of link.parentElement.querySelectorAll("[tabindex='0']")) other.tabIndex = -1;
  link.tabIndex = 0;
}

// Stops a double click from following two links, and a drag that selects a link's text from following it.
// Calls `onRepeat` for a link to the current address, for which the browser fires no hashchange.
function handleLinkClicks(onRepeat) {
  const MIN_DRAG_PIXELS = 4;
  let mouseDown = null;
  let hasActivated = false;
  addEventListener("mousedown", (event) => {
    mouseDown = event;
    if (event.detail === 1) hasActivated = false;
    // The first click has replaced what is under the pointer.
    else if (hasActivated) event.preventDefault();
  });
  addEventListener("click", (event) => {
    const control = event.target.closest("a, button");
    if (!control) return;
    // `detail` is the click count, which is 0 for the keyboard.
    const dragPixels = event.detail && mouseDown ? Math.hypot(event.x - mouseDown.x, event.y - mouseDown.y) : 0;
    if ((event.detail > 1 && hasActivated) || (dragPixels >= MIN_DRAG_PIXELS && !getSelection().isCollapsed)) {
      event.preventDefault();
      event.stopPropagation();
      return;
    }
    hasActivated = true;
    if (control.hash === location.hash && !event.ctrlKey && !event.metaKey && !event.shiftKey) {
      event.preventDefault();
      onRepeat();
    }
  }, { capture: true });
}

// Makes `list` one stop for the Tab key, inside which the arrow keys move.
function useArrowKeys(list) {
  // The link in the next row up (-1) or down (1) that is most nearly in line with `link`.
  function findInAdjacentRow(link, direction) {
    const candidates = [...list.children].filter((other) => direction * (other.offsetTop - link.offsetTop) > 0);
    const row = candidates.filter((other) => other.offsetTop === candidates.at(direction > 0 ? 0 : -1).offsetTop);
    return row.findLast((other) => other.offsetLeft <= link.offsetLeft + link.offsetWidth / 2);
  }
  const moves = {
    ArrowLeft: (link) => link.previousElementSibling,
    ArrowRight: (link) => link.nextElementSibling,
    ArrowUp: (link) => findInAdjacentRow(link, -1),
    ArrowDown: (link) => findInAdjacentRow(link, 1),
    Home: () => list.firstElementChild,
    End: () => list.lastElementChild,
  };
  list.addEventListener("focusin", ({ target }) => target !== list && makeTabStop(target));
  list.addEventListener("keydown", (event) => {
    // Alt with an arrow is the browser's Back and Forward.
    if (!moves[event.key] || event.altKey || event.metaKey || event.target === list) return;
    event.preventDefault();
    moves[event.key](event.target)?.focus();
  });
}
