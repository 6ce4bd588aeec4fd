// Helpers for the page's elements.

export const $ = (id) => document.getElementById(id);
export const create = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);

// Shows a file in an <img>, and frees the one that it showed before.
export function showFile(image, file) {
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(file);
}

// Removes an element's children, and frees the files that they show or link to.
export function empty(element) {
  for (const each of element.querySelectorAll("img, a")) URL.revokeObjectURL(each.src ?? each.href);
  element.replaceChildren();
}
