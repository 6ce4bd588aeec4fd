// Keeps the gallery's pictures in the browser's IndexedDB. Any call may fail, if that is full or blocked.

export const MAX_PICTURES = 100;
const STORE = "pictures";

// Runs one transaction, and returns the result of the request that `use` returns.
function transact(mode, use) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("sdtriton");
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE, { keyPath: "id" });
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  }).then((database) => new Promise((resolve, reject) => {
    const transaction = database.transaction(STORE, mode);
    // This waits for the transaction to end.
    database.close();
    const request = use(transaction.objectStore(STORE));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  }));
}

// Returns them in the order of their ids, which is the oldest first.
export const loadAll = () => transact("readonly", (store) => store.getAll());
export const remove = (id) => transact("readwrite", (store) => store.delete(id));

// Stores a picture, and returns the ids of the old ones that had to make room for it.
export async function add(picture) {
  const ids = await transact("readwrite", (store) => {
    store.put(picture);
    return store.getAllKeys();
  });
  const oldest = ids.slice(0, -MAX_PICTURES);
  await Promise.all(oldest.map(remove));
  return oldest;
}
