import js from '@eslint/js';
import jsdoc from 'eslint-plugin-jsdoc';
import globals from 'globals';

const asText = 'Make elements with widgets.js, which keeps outside text as text.';

export default [
  js.configs.recommended,
  {
    plugins: { jsdoc },
    rules: {
      eqeqeq: 'error',
      'max-len': ['error', { code: 120, ignorePattern: "_\\('[^']{40}" }],
      'no-shadow': 'error',
      'prefer-const': 'error',
      'jsdoc/require-jsdoc': 'error',
      'jsdoc/require-param': 'error',
      'jsdoc/require-returns': ['error', { forceRequireReturn: true }],
    },
  },
  { files: ['tests/**'], languageOptions: { globals: globals.node } },
  {
    files: ['htdocs/**'],
    // LuCI runs each file as the body of a function. The type check finds undefined names.
    languageOptions: { sourceType: 'script', parserOptions: { ecmaFeatures: { globalReturn: true } } },
    rules: {
      'no-undef': 'off',
      'no-restricted-properties': [
        'error',
        ...['innerHTML', 'outerHTML', 'insertAdjacentHTML'].map((property) => ({ property, message: asText })),
      ],
    },
  },
  {
    files: ['htdocs/**'],
    ignores: ['**/widgets.js'],
    rules: {
      'no-restricted-syntax': [
        'error',
        { selector: 'CallExpression[callee.name="E"]', message: asText },
        { selector: 'MemberExpression[property.name=/^(showModal|addNotification)$/]', message: asText },
      ],
    },
  },
];
