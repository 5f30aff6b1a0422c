// Rank sections, where Sphinx's own search ranks whole pages. sections.py writes INDEX.
const FILLER = new Set("a an and are by do does for how i in is it my of on ray the to was why with".split(" "));

function terms(text) {
  let plain = ` ${text.toLowerCase().replace(/[^a-z0-9_]+/g, " ")} `;
  for (const [word, others] of Object.entries(INDEX.synonyms)) {
    for (const other of others) plain = plain.replaceAll(` ${other} `, ` ${word} `);
  }
  const words = plain.split(" ").filter((word) => word && !FILLER.has(word));
  return words.map((word) => (word.length > 4 ? word.replace(/(ing|ed|es|e|s)$/, "") : word));
}

// BM25, in which a word of the title counts four times. A pasted message counts double as a whole.
function rank(wanted) {
  const texts = INDEX.sections.map((s) => terms(`${`${s.title} `.repeat(4)} ${s.page} ${s.prose} ${s.output}`));
  const usual = texts.flat().length / texts.length;
  const rarity = wanted.map((term) => Math.log(1 + texts.length / (1 + texts.filter((t) => t.includes(term)).length)));
  const scored = INDEX.sections.map((section, index) => {
    const damping = 1.2 * (0.25 + (0.75 * texts[index].length) / usual);
    const counts = wanted.map((term) => texts[index].filter((word) => word === term).length);
    const score = counts.reduce((sum, count, n) => sum + (rarity[n] * count) / (count + damping), 0);
    const isQuoted = query.split(" ").length > 4 && section.prose.toLowerCase().includes(query.toLowerCase());
    return { section, score: isQuoted ? 2 * score : score };
  });
  return scored.filter((hit) => hit.score).sort((a, b) => b.score - a.score).map((hit) => hit.section);
}

// The sentence with the most words of the query, and the one after it.
function excerpt(section, wanted) {
  const sentences = section.prose.split(/(?<=[.?])\s+/);
  const matches = sentences.map((sentence) => wanted.filter((term) => terms(sentence).includes(term)).length);
  const best = matches.indexOf(Math.max(...matches));
  const text = sentences.slice(best, best + 2).join(" ");
  return text.length > 300 ? `${text.slice(0, text.lastIndexOf(" ", 300))} …` : text;
}

const query = new URLSearchParams(location.search).get("q") ?? "";
const wanted = [...new Set(terms(query))];
const results = document.getElementById("search-results");
const add = (parent, tag, fields) => parent.appendChild(Object.assign(document.createElement(tag), fields));
for (const section of rank(wanted).slice(0, 15)) {
  const item = add(results, "li");
  const title = section.title === section.page ? section.page : `${section.page}: ${section.title}`;
  add(item, "a", { href: section.url, textContent: title });
  add(item, "p", { textContent: excerpt(section, wanted) });
}
if (!results.children.length) results.replaceWith(`No section matches “${query}”.`);
