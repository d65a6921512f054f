// The tree and its items, as outline.py wrote them.
// A path is the index of one node in each level, from the root down. An item is its index in SID order.

const range = (start, end) => Array.from({ length: end - start }, (_, index) => start + index);

// The start offset of each range, followed by the end of the last.
function computeOffsets(lengths) {
  const starts = new Uint32Array(lengths.length + 1);
  for (let index = 0; index < lengths.length; index++) starts[index + 1] = starts[index] + lengths[index];
  return starts;
}

// Binary search for the range that contains `position`.
function findRange(starts, position) {
  let low = 0;
  let high = starts.length - 1;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (starts[middle] <= position) low = middle;
    else high = middle;
  }
  return low;
}

function decompress(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

function decodeBytePlanes(buffer) {
  const bytes = new Uint8Array(buffer);
  const count = bytes.length / 4;
  const values = new Uint32Array(count);
  for (let index = 0; index < count; index++) {
    values[index] = bytes[index] | (bytes[count + index] << 8) | (bytes[2 * count + index] << 16) | (bytes[3 * count + index] << 24);
  }
  return values;
}

class Catalog {
  constructor({ levels, items, vocabulary }, titleWords) {
    this.levels = levels.map((level) => ({
      ...level,
      firstChild: computeOffsets(level.children),
      firstItem: computeOffsets(level.includedCounts),
    }));
    this.ids = items.ids;
    this.lastCodes = items.lastCodes;
    // For each shared SID: the range of its items that the page includes, and its total item count.
    this.collisions = items.collisions.map(([start, end, size]) => ({ start, end, size }));
    this.colliding = new Set(this.collisions.flatMap(({ start, end }) => range(start, end)));
    this.vocabulary = vocabulary;
    this.titleWords = titleWords;
    this.firstWord = computeOffsets(items.wordCounts);
  }

  // `size` counts all its items; the page holds those from `start` to `end`.
  getNode(path) {
    const level = this.levels[path.length - 1];
    const index = path.at(-1);
    const start = level.firstItem[index];
    return {
      path,
      prefix: path.slice(1).map((node, depth) => this.levels[depth + 1].codes[node]).join("-"),
      isCluster: path.length === this.levels.length,
      size: level.sizes[index],
      colliding: level.colliding[index],
      start,
      end: level.firstItem[index + 1],
      representative: level.representatives[index] < 0 ? null : start + level.representatives[index],
    };
  }

  getChildren({ path }) {
    const { firstChild } = this.levels[path.length - 1];
    return range(firstChild[path.at(-1)], firstChild[path.at(-1) + 1]).map((child) => this.getNode([...path, child]));
  }

  // The deepest node that `codes` lead to.
  findDeepestNode(codes) {
    const path = [0];
    for (const code of codes.slice(0, this.levels.length - 1)) {
      const { firstChild } = this.levels[path.length - 1];
      const child = this.levels[path.length].codes.indexOf(code, firstChild[path.at(-1)]);
      if (child < 0 || child >= firstChild[path.at(-1) + 1]) break;
      path.push(child);
    }
    return this.getNode(path);
  }

  getItem(index) {
    const words = this.titleWords.subarray(this.firstWord[index], this.firstWord[index + 1]);
    const { prefix } = this.getNode(this.levels.map((level) => findRange(level.firstItem, index)));
    return {
      id: this.ids[index],
      title: Array.from(words, (word) => this.vocabulary[word]).join(" ").trim(),
      prefix,
      sid: [prefix, this.lastCodes[index]].filter((part) => part !== "").join("-"),
      isColliding: this.colliding.has(index),
    };
  }

  // Up to `count` items, spread evenly over a node.
  sampleItems({ start, end }, count) {
    const exampleCount = Math.min(count, end - start);
    return range(0, exampleCount).map((index) => start + Math.floor((index * (end - start)) / exampleCount));
  }
}
