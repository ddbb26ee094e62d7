// Indents JSON by its tokens. Parsing it would round large numbers, and drop repeated keys.

import { h } from "./dom.js";

const TOKEN = /"(?:[^"\\]|\\.)*"|[{}[\],:]|[^\s{}[\],:"]+/g;
const CLOSERS = new Map([["{", "}"], ["[", "]"]]);
const DEEPEST = 32;

function isStructure(text) {
  try {
    return JSON.parse(text) instanceof Object;
  } catch {
    return false;
  }
}

function kindOf(token, next) {
  if (!token.startsWith('"')) return "json-literal";
  return next === ":" ? "json-key" : "json-string";
}

// Returns null unless the text is an object or an array, of a depth that is worth indenting.
export function formatJson(text) {
  if (!isStructure(text)) return null;
  const tokens = text.match(TOKEN);
  const parts = [];
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(depth)}`;
  for (let index = 0; index < tokens.length; index += 1) {
    const [token, next] = [tokens[index], tokens[index + 1]];
    if (CLOSERS.has(token) && CLOSERS.get(token) === next) {
      parts.push(token + next);
      index += 1;
    } else if (CLOSERS.has(token)) {
      depth += 1;
      if (depth > DEEPEST) return null;
      parts.push(token + newLine());
    } else if (token === "}" || token === "]") {
      depth -= 1;
      parts.push(newLine() + token);
    } else if (token === ",") parts.push(`,${newLine()}`);
    else if (token === ":") parts.push(": ");
    else parts.push(h("span", { class: kindOf(token, next) }, token));
  }
  return parts;
}
