// Parses JSON, and gives each `seed` as text, since a Number would round one above 2^53.
export const parseJson = (text) => JSON.parse(text.replace(/"seed": ?(\d+)(?=[,}])/g, '"seed":"$1"'));
