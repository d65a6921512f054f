// Finds items by title, id and SID.

// Case, accents, apostrophes and quotation marks do not count, so that "loreal" finds "L'Oréal".
const normalizeText = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f'‘’"“”„«»]/g, "").toLowerCase();

// The codes of an SID or a prefix, written as 12-7, [12, 7] or <a_12><b_7>. Null for any other text.
function parseCodes(text) {
  const digits = text.replace(/<[a-z_]+_(\d+)>/gi, " $1 ");
  // A number such as 007 is an id, never a code.
  if (/[^\d\s,()[\]-]|\b0\d/.test(digits)) return null;
  return digits.match(/\d+/g)?.map(Number) ?? null;
}

// Many short texts as the lines of one string, which a browser scans far faster than an array.
class PackedStrings {
  constructor(texts) {
    this.text = normalizeText(`\n${texts.map((text) => text.replaceAll("\n", " ")).join("\n")}\n`);
    this.starts = new Uint32Array(texts.length + 1);
    for (let index = 0, offset = 0; index <= texts.length; index++) offset = this.starts[index] = this.text.indexOf("\n", offset) + 1;
  }

  // Calls `visit(index, isAtStart)` for each string that contains `substring`, until it returns true.
  forEachContaining(substring, visit) {
    const { text, starts } = this;
    for (let offset = text.indexOf(substring), stringIndex = 0; offset >= 0; offset = text.indexOf(substring, starts[++stringIndex])) {
      while (starts[stringIndex + 1] <= offset) stringIndex++;
      if (visit(stringIndex, offset === starts[stringIndex])) return;
    }
  }

  getString(index) {
    return this.text.slice(this.starts[index], this.starts[index + 1] - 1);
  }

  findEqual(target) {
    const matches = [];
    for (let offset = -1; (offset = this.text.indexOf(`\n${target}\n`, offset + 1)) >= 0;) {
      matches.push(findRange(this.starts, offset + 1));
    }
    return matches;
  }
}

class Search {
  // A word's mask has two bits for each term: it contains the term, and it starts with the term.
  static MAX_TERMS = 15;
  // As _MAX_TITLE_CHARACTERS in outline.py.
  static MAX_TITLE_CHARACTERS = 300;

  constructor(catalog) {
    this.catalog = catalog;
    this.ids = new PackedStrings(catalog.ids);
    this.words = new PackedStrings(catalog.vocabulary);
  }

  // The prefix that `query` names, if any, and up to `limit` items, best first.
  // The first `exactCount` items have `query` as their id, SID or title.
  find(query, limit) {
    const text = normalizeText(query).trim();
    if (!text) return { node: null, items: [], exactCount: 0 };
    // The page shows "SID 1-57-154-0 · item id 7", and users paste either part or both.
    const codes = parseCodes(text.replace(/^(sid|prefix)\b:?/, "").replace(/·?\s*item id .*$/, ""));
    const labeledId = text.match(/(?:^|[\s·])(?:item id|^id|^item):? +(.+)$/)?.[1];
    const sameIds = this.ids.findEqual(text);
    const { exactMatches, partialMatches } = this.findByTitle(query, limit);
    const items = new Set([
      ...sameIds.filter((item) => this.catalog.ids[item] === query.trim()),
      ...sameIds,
      ...(labeledId ? this.ids.findEqual(labeledId) : []),
      ...this.findBySid(codes),
      ...exactMatches,
    ]);
    const exactCount = items.size;
    for (const item of partialMatches) items.add(item);
    if (items.size < limit) this.ids.forEachContaining(text, (item) => items.add(item).size >= limit);
    const node = codes && this.catalog.findDeepestNode(codes);
    return { node: node?.path.length === codes?.length + 1 ? node : null, items: [...items].slice(0, limit), exactCount };
  }

  findBySid(codes) {
    const { catalog } = this;
    if (codes?.length !== catalog.levels.length) return [];
    const { isCluster, start, end } = catalog.findDeepestNode(codes);
    return isCluster ? range(start, end).filter((item) => catalog.lastCodes[item] === codes.at(-1)) : [];
  }

  // Titles that contain every term. `partialMatches` has three tiers: the terms start consecutive words, they
  // start any words, and they are inside words. Within a tier, titles with fewer words come first.
  findByTitle(query, limit) {
    const { titleWords, firstWord, vocabulary, ids } = this.catalog;
    const exactMatches = [];
    const noMatches = { exactMatches, partialMatches: [] };
    const phrase = normalizeText([...query.trim()].slice(0, Search.MAX_TITLE_CHARACTERS).join("")).split(/\s+/).filter(Boolean);
    const terms = [...new Set(phrase)].slice(0, Search.MAX_TERMS);
    if (!terms.length) return noMatches;
    const masks = new Int32Array(vocabulary.length);
    let allTermsMask = 0;
    for (const [termIndex, term] of terms.entries()) {
      const containsBit = 1 << (2 * termIndex);
      let isKnown = false;
      this.words.forEachContaining(term, (word, isAtStart) => {
        masks[word] |= isAtStart ? 3 * containsBit : containsBit;
        isKnown = true;
      });
      if (!isKnown) return noMatches;
      allTermsMask |= containsBit;
    }

    const startBits = phrase.slice(0, Search.MAX_TERMS).map((term) => 2 << (2 * terms.indexOf(term)));
    const containsPhrase = (start, end) => {
      for (let first = start; first + startBits.length <= end; first++) {
        let matched = 0;
        while (matched < startBits.length && masks[titleWords[first + matched]] & startBits[matched]) matched++;
        if (matched === startBits.length) return true;
      }
      return false;
    };
    const wordStarts = this.words.starts;
    const equalsPhrase = (start, end) => {
      let matched = 0;
      for (let offset = start; offset < end; offset++) {
        const word = titleWords[offset];
        const length = wordStarts[word + 1] - wordStarts[word] - 1;
        // A word of quotation marks alone normalizes to an empty string.
        if (!length) continue;
        if (length !== phrase[matched]?.length || this.words.getString(word) !== phrase[matched++]) return false;
      }
      return matched === phrase.length;
    };

    // A bucket sort by tier and word count.
    const buckets = Array.from({ length: 3 * Search.MAX_TITLE_CHARACTERS }, () => []);
    for (let item = 0; item < ids.length; item++) {
      const start = firstWord[item];
      const end = firstWord[item + 1];
      let mask = 0;
      for (let offset = start; offset < end; offset++) mask |= masks[titleWords[offset]];
      if ((mask & allTermsMask) !== allTermsMask) continue;
      const tier = mask !== 3 * allTermsMask ? 2 : phrase.length === 1 || containsPhrase(start, end) ? 0 : 1;
      const isExact = tier < 2 && equalsPhrase(start, end);
      const bucket = isExact ? exactMatches : buckets[tier * Search.MAX_TITLE_CHARACTERS + end - start];
      if (bucket.length < limit) bucket.push(item);
    }
    return { exactMatches, partialMatches: buckets.flat().slice(0, limit) };
  }
}
