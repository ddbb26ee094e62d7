// Builds the page's elements. Every string becomes a text node: nothing is ever parsed as HTML.

const INVISIBLE = /((?:(?![\n\t])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}])+)/u;

function spell(character) {
  return `\\u{${character.codePointAt(0).toString(16)}}`;
}

// Controls and direction overrides are spelt out, and marked apart from text that looks like that.
function visible(text) {
  return text.split(INVISIBLE).map((part, index) => {
    if (index % 2 === 0) return part;
    const mark = document.createElement("span");
    mark.className = "escape";
    mark.textContent = Array.from(part, spell).join("");
    return mark;
  });
}

export function fill(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child === null || child === undefined || child === false) continue;
    for (const part of child instanceof Node ? [child] : visible(String(child))) {
      if (part !== "") parent.append(part);
    }
  }
  return parent;
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== null && value !== undefined) element.setAttribute(name, value);
  }
  return fill(element, children);
}

export const h = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, so that focus, selection and scrolling outlast a refresh.
// Of the handlers, it carries over only `onclick`.
export function patch(old, fresh) {
  const children = [...fresh.childNodes];
  while (old.childNodes.length > children.length) old.lastChild.remove();
  children.forEach((child, index) => {
    const current = old.childNodes[index];
    if (!current) old.append(child);
    else if (current.nodeName !== child.nodeName) current.replaceWith(child);
    else if (!child.attributes) {
      if (current.data !== child.data) current.data = child.data;
    } else {
      current.onclick = child.onclick;
      for (const name of current.getAttributeNames()) {
        if (!child.hasAttribute(name)) current.removeAttribute(name);
      }
      for (const { name, value } of child.attributes) {
        if (current.getAttribute(name) !== value) current.setAttribute(name, value);
      }
      patch(current, child);
    }
  });
}
