// The entry point. The URL fragment holds the current prefix and item, so Back, reload and links all work.
(async () => {
  const BOXES_PER_PAGE = 300;
  const COLLISIONS_PER_PAGE = 30;
  const MATCHES_PER_PAGE = 20;
  const MAX_MATCHES = 1000;
  const EXAMPLE_COUNT = 10;
  // With no more boxes than this, each is wide enough to list several item names.
  const FEW_BOXES = 15;
  const HUES = [212, 28, 158, 275, 48, 188, 100, 315, 238];

  const getElement = (id) => document.getElementById(id);
  const [tree, resultList, query] = ["tree", "listed", "query"].map(getElement);
  const [data, planes] = await Promise.all([
    decompress(getElement("data").textContent).json(),
    decompress(getElement("title-words").textContent).arrayBuffer(),
  ]);
  const catalog = new Catalog(data, decodeBytePlanes(planes));
  const search = new Search(catalog);
  const createLinkToItem = (item) => createItemLink(catalog.getItem(item));
  let currentNode = null;

  function getExampleNames(node, count) {
    const items = new Set([node.representative ?? [], catalog.sampleItems(node, count)].flat());
    return [...items].slice(0, count).map((item) => getItemName(catalog.getItem(item)));
  }

  // Both draw functions return the index of the box to focus.
  function drawPrefixes(node, previousNode) {
    const children = catalog.getChildren(node).sort((a, b) => b.size - a.size);
    const isFew = children.length <= FEW_BOXES;
    const current = Math.max(0, children.findIndex((child) => child.path.at(-1) === previousNode?.path[node.path.length]));
    renderList(tree, children, (child, index) => {
      const box = createPrefixLink(child, getExampleNames(child, isFew ? 4 : 1));
      box.style.cssText = `--hue: ${HUES[index % HUES.length]}; --size: ${(100 * child.size) / children[0].size}%`;
      return box;
    }, BOXES_PER_PAGE, current);
    tree.className = isFew ? "few" : "many";
    getElement("caption").textContent =
      `${formatCount(children.length, "prefix", "prefixes")}, largest first, named after their items. Click one to zoom in.`;
    return current;
  }

  function drawItems(node, id) {
    const items = range(node.start, node.end);
    const selectedIndex = items.findIndex((item) => catalog.ids[item] === id);
    renderList(tree, items, createLinkToItem, BOXES_PER_PAGE, selectedIndex);
    tree.className = "items";
    const includedNote = items.length < node.size ? `, of which this page holds ${items.length.toLocaleString("en")}` : "";
    getElement("caption").textContent = `A cluster of ${formatCount(node.size, "item")}${includedNote}.`;
    tree.children[selectedIndex]?.setAttribute("aria-current", "true");
    return Math.max(0, selectedIndex);
  }

  function drawPath({ path }) {
    getElement("path").replaceChildren(...path.map((_, depth) => {
      const { prefix } = catalog.getNode(path.slice(0, depth + 1));
      const isLast = depth === path.length - 1;
      return createElement(isLast ? "b" : "a", isLast ? {} : { href: getAddress(prefix) }, prefix || "All items");
    }));
  }

  function listExamples() {
    const examples = catalog.sampleItems(currentNode, EXAMPLE_COUNT);
    const total = formatCount(currentNode.size, "item");
    getElement("listed-heading").textContent = examples.length < currentNode.size ? `${examples.length} of ${total}` : total;
    renderList(resultList, examples, createLinkToItem, EXAMPLE_COUNT);
  }

  function listMatches() {
    const { node, items, exactCount } = search.find(query.value, MAX_MATCHES + 1);
    const count = items.length > MAX_MATCHES ? `Over ${formatCount(MAX_MATCHES, "item")}` : formatCount(items.length, "item");
    const summary = [node && "1 prefix", items.length && count].filter(Boolean).join(" and ");
    getElement("listed-heading").textContent = `${summary || "Nothing"} found`;
    const entries = items.slice(0, MAX_MATCHES);
    // An item whose id or title is a number comes before the prefix of that number.
    if (node) entries.splice(exactCount, 0, node);
    const createLink = (entry) =>
      entry === node ? createPrefixLink(node, getExampleNames(node, 1)) : createLinkToItem(entry);
    renderList(resultList, entries, createLink, MATCHES_PER_PAGE);
    resultList.firstElementChild?.scrollIntoView({ block: "nearest" });
  }

  function showAddress() {
    const address = new URLSearchParams(location.hash.slice(1));
    const prefix = address.get("prefix") ?? "";
    const previousNode = currentNode;
    const isSearching = query.value.trim() !== "";
    // The focus stays in the search, so that one can step through its results.
    const takesFocus = previousNode && !(isSearching && getElement("finder").contains(document.activeElement));
    currentNode = catalog.findDeepestNode(parseCodes(prefix) ?? []);
    drawPath(currentNode);
    const focusIndex = currentNode.isCluster ? drawItems(currentNode, address.get("item")) : drawPrefixes(currentNode, previousNode);
    const isItemMissing = address.has("item") && !tree.querySelector("[aria-current]");
    getElement("notice").textContent = prefix !== currentNode.prefix ? `This report has no prefix ${prefix}.`
      : isItemMissing ? `This report has no item ${address.get("item")} here.` : "";
    if (!isSearching) listExamples();
    const box = tree.children[focusIndex];
    if (!box) return;
    makeTabStop(box);
    tree.scrollTop = focusIndex && box.offsetTop - tree.clientHeight / 2;
    if (takesFocus) box.focus({ preventScroll: true });
    // The tree is off screen after a click further down the page, and below the search in a narrow window.
    if (previousNode || location.hash) {
      tree.parentElement.scrollIntoView({ block: "nearest" });
      box.scrollIntoView({ block: "nearest" });
    }
  }

  function isTreeInView() {
    const { top, bottom } = tree.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  }

  addEventListener("hashchange", showAddress);
  handleLinkClicks(showAddress);
  query.addEventListener("input", () => (query.value.trim() ? listMatches() : listExamples()));
  query.addEventListener("keydown", (event) => {
    if (event.isComposing || !["Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "ArrowDown") resultList.firstElementChild?.focus();
    else if (query.value.trim()) resultList.firstElementChild?.click();
  });
  addEventListener("keydown", (event) => {
    if (event.target === query || event.ctrlKey || event.metaKey) return;
    if (event.key === "/") {
      event.preventDefault();
      query.focus();
      query.select();
    }
    // Nothing has the focus after a load. Further down the page, the arrow keys scroll as usual.
    const isArrow = event.key.startsWith("Arrow") && !event.altKey && !event.shiftKey;
    if (isArrow && !event.target.closest("a, button") && !event.defaultPrevented && isTreeInView()) {
      event.preventDefault();
      tree.querySelector("[tabindex='0']")?.focus();
    }
    if (["Escape", "Backspace"].includes(event.key)) [...getElement("path").querySelectorAll("a")].at(-1)?.click();
  });

  const colliding = getElement("colliding");
  const createLinkToCollision = (collision) =>
    createCollisionLink(catalog.sampleItems(collision, EXAMPLE_COUNT).map((index) => catalog.getItem(index)), collision.size);
  if (colliding) renderList(colliding, catalog.collisions, createLinkToCollision, COLLISIONS_PER_PAGE);
  [tree, resultList, colliding].filter(Boolean).forEach(useArrowKeys);
  showAddress();
  query.disabled = false;
  for (const [id, figure] of Object.entries(data.figures).filter(([, figure]) => figure)) {
    getElement(id).replaceChildren();
    await Plotly.newPlot(id, figure.data, figure.layout, { displayModeBar: false, responsive: true });
  }
  document.body.dataset.ready = "";
})();
